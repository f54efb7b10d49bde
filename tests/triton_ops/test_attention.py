"""Rope, the cache update and attention, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.triton_ops.attention import cached_attention, prompt_attention
from moeforge.triton_ops.rope import rope_and_cache
from tests.triton_ops.tensors import DTYPES, assert_close, each_dtype, on_any_device, placed

pytestmark = on_any_device


@each_dtype
@pytest.mark.parametrize(("norm", "clip"), [(None, None), ("head", None), ("projection", 0.8)])
@pytest.mark.parametrize(
    ("pasts", "tokens", "heads", "kv_heads", "size"), [([0, 39, 7], 1, 6, 3, 10), ([3], 37, 5, 1, 16)]
)
def test_rope_turns_queries_and_keys_and_writes_only_the_new_positions(
    pasts, tokens, heads, kv_heads, size, norm, clip, dtype
):
    torch.manual_seed(0)
    qkv = torch.randn(len(pasts), tokens, heads + 2 * kv_heads, size).to(dtype)
    caches = torch.randn(2, len(pasts), kv_heads, 40, size).to(dtype)
    angles = torch.randn(40, size // 2)
    gains = [torch.rand(1 if norm == "head" else count, size) + 0.5 for count in (heads, kv_heads)] if norm else []

    parts = list(qkv.double().split([heads, kv_heads, kv_heads], 2))
    for index, gain in enumerate(gains):
        mean_square = parts[index].square().mean(-1 if norm == "head" else (-2, -1), keepdim=True)
        parts[index] = parts[index] / (mean_square + 0.1).sqrt() * gain
    query, key, value = (part.clamp(-clip, clip) if clip else part for part in parts)
    positions = torch.tensor(pasts)[:, None] + torch.arange(tokens)
    turns = torch.exp(1j * angles.double())[positions].unsqueeze(2)
    query, key = (torch.complex(*part.chunk(2, -1)) * turns for part in (query, key))
    query, key = (torch.cat([part.real, part.imag], -1) for part in (query, key))
    expected = caches.double()
    for row, where in enumerate(positions):
        expected[:, row, :, where] = torch.stack([key[row], value[row]]).transpose(1, 2)

    keys, values = map(placed, caches)
    tables = (torch.tensor(pasts), angles.cos(), angles.sin(), *(gain.flatten() for gain in gains))
    flat = placed(qkv.flatten(2).flatten(0, 1))
    found = rope_and_cache(flat, keys, values, *map(placed, tables), epsilon=0.1, clip=clip)
    assert_close(found, query.flatten(2).flatten(0, 1), dtype)
    assert_close(torch.stack([keys, values]), expected, dtype)


def attention_problem(pasts, tokens, group, kv_heads, size, window, dtype):
    """Whatever part of the cache no query may see holds NaN."""
    torch.manual_seed(0)
    query = torch.randn(len(pasts), tokens, group * kv_heads, size).to(dtype)
    keys, values = torch.randn(2, len(pasts), kv_heads, max(pasts) + tokens + 3, size).to(dtype)
    age = (torch.tensor(pasts)[:, None] + torch.arange(tokens))[:, None, :, None] - torch.arange(keys.shape[2])
    unseen = (age < 0) | (age >= window)  # [B, 1, T, C]
    wide_keys, wide_values = (cache.double().repeat_interleave(group, 1) for cache in (keys, values))
    scores = 0.3 * query.double().transpose(1, 2) @ wide_keys.mT
    expected = (scores.masked_fill(unseen, -torch.inf).softmax(-1) @ wide_values).transpose(1, 2)
    dead = unseen.all(2).unsqueeze(-1)
    operands = query.flatten(2).flatten(0, 1), keys.masked_fill(dead, torch.nan), values.masked_fill(dead, torch.nan)
    return list(map(placed, operands)), expected.flatten(2).flatten(0, 1)


def assert_attention_matches(pasts, tokens, group, kv_heads, size, window, dtype):
    operands, expected = attention_problem(pasts, tokens, group, kv_heads, size, window, dtype)
    found = cached_attention(*operands, placed(torch.tensor(pasts)), 0.3, window)
    assert_close(found, expected, dtype, roundings=2)


@each_dtype
@pytest.mark.parametrize(
    ("pasts", "tokens", "group", "kv_heads", "size", "window"),
    [
        ([0, 200, 63, 64], 1, 3, 1, 10, 999),  # split four ways, with parts that are empty
        ([300], 1, 1, 2, 128, 100),
        ([5, 40], 1, 17, 1, 16, 7),  # a group larger than a tile
        ([70], 45, 3, 2, 24, 999),
        ([0], 150, 1, 1, 16, 9),  # tokens that see nothing of their first tile
    ],
)
def test_attention_matches_float64_and_reads_only_the_live_cache(pasts, tokens, group, kv_heads, size, window, dtype):
    assert_attention_matches(pasts, tokens, group, kv_heads, size, window, dtype)


@each_dtype
def test_a_whole_prompt_through_pytorchs_attention_matches_float64(dtype):
    operands, expected = attention_problem([0], 37, 3, 2, 10, 999, dtype)
    assert_close(prompt_attention(*operands, 0.3), expected, dtype, roundings=2)


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.thorough)])
def test_attention_of_any_shape_matches_float64(examples):
    problems = st.tuples(
        st.lists(st.integers(0, 200), min_size=1, max_size=3),
        st.just(1) | st.integers(1, 70),
        st.integers(1, 5),
        st.integers(1, 2),
        st.integers(4, 40).map(lambda half: 2 * half),
        st.integers(1, 300),
        st.sampled_from(DTYPES),
    )

    @settings(max_examples=examples)
    @given(problems)
    def matches(problem):
        assert_attention_matches(*problem)

    matches()
