"""Rope, the cache update and attention over packed tokens and scattered pages, against float64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.triton_ops.attention import attention
from moeforge.triton_ops.decode_attention import arrival_counters
from moeforge.triton_ops.paged_cache import Batch, PagedCache
from moeforge.triton_ops.rope import Rope
from tests.triton_ops.tensors import DEVICE, DTYPES, assert_close, each_dtype, on_any_device, placed

pytestmark = on_any_device

SCALE, EPSILON = 0.3, 0.1


def rotated(qkv, positions, heads, angles, gains, norm, clip):
    """Queries, keys and values in float64, each [tokens, heads, size]."""
    kv_heads = (qkv.shape[1] - heads) // 2
    parts = list(qkv.double().split([heads, kv_heads, kv_heads], 1))
    for index, gain in enumerate(gains):
        mean_square = parts[index].square().mean(-1 if norm == "head" else (-2, -1), keepdim=True)
        parts[index] = parts[index] / (mean_square + EPSILON).sqrt() * gain
    query, key, value = (part.clamp(-clip, clip) if clip else part for part in parts)
    turns = torch.exp(1j * angles.double())[positions].unsqueeze(1)
    query, key = (torch.complex(*part.chunk(2, -1)) * turns for part in (query, key))
    return *(torch.cat([part.real, part.imag], -1) for part in (query, key)), value


def assert_attention_matches(sequences, group, kv_heads, size, window, dtype, norm=None, clip=None, page=16, padding=0):
    """`sequences` are pairs: the tokens in the cache, and the new ones. Whatever no query may see holds NaN."""
    torch.manual_seed(0)
    heads, width = group * kv_heads, max(past + new for past, new in sequences) // page + 1
    starts = [0, *itertools.accumulate(new for _, new in sequences)]
    positions = [past + offset for past, new in sequences for offset in range(new)] + [0] * padding
    owners = [number for number, (_, new) in enumerate(sequences) for _ in range(new)] + [-1] * padding
    qkv, angles = (
        torch.randn(len(positions), heads + 2 * kv_heads, size).to(dtype),
        torch.randn(width * page, size // 2),
    )
    gains = [torch.rand(1 if norm == "head" else count, size) + 0.5 for count in (heads, kv_heads)] if norm else []
    query, *new_entries = rotated(qkv, torch.tensor(positions), heads, angles, gains, norm, clip)

    table = torch.randperm(len(sequences) * width).view(-1, width)
    before = torch.full((2, table.numel(), kv_heads, page, size), torch.nan, dtype=dtype)
    after, expected = before.double(), []
    for (past, new), pages, start in zip(sequences, table, starts, strict=False):
        seen = torch.arange(max(0, past - window + 1), past + new)
        old, count = (pages[seen // page], seen % page), len(seen) - new
        entries = torch.randn(len(seen), 2, kv_heads, size).to(dtype).double()
        entries[count:] = torch.stack(new_entries, 1)[start : start + new]
        before[:, old[0][:count], :, old[1][:count]] = entries[:count].to(dtype)
        after[:, old[0], :, old[1]] = entries
        keys, values = entries.to(dtype).double().repeat_interleave(group, 2).permute(1, 2, 0, 3)
        age = torch.arange(past, past + new)[:, None] - seen
        scores = SCALE * query[start : start + new].to(dtype).double().transpose(0, 1) @ keys.mT
        odds = scores.masked_fill((age < 0) | (age >= window), -torch.inf).softmax(-1)
        expected.append((odds @ values).transpose(0, 1).flatten(1))

    batch = Batch(*(placed(torch.as_tensor(part).int()) for part in (positions, owners, starts, table)), width)
    tables = map(placed, (angles.cos(), angles.sin(), *(gain.flatten() for gain in gains)))
    rope = Rope(heads, *tables, by_head=norm == "head", epsilon=EPSILON, clip=clip)
    cache, arrivals = PagedCache.of(*map(placed, before)), arrival_counters(DEVICE)
    operands = placed(qkv.flatten(1)), rope, batch, cache, SCALE, window, arrivals
    found = attention(*operands)[: starts[-1]]

    assert_close(found, torch.cat(expected), dtype, roundings=2)
    written = torch.stack([cache.key_pages, cache.value_pages]).cpu()
    assert torch.equal(written.isnan(), after.isnan())
    assert_close(written.nan_to_num(), after.nan_to_num(), dtype)
    assert not arrivals.any()
    return found, operands


@each_dtype
@pytest.mark.parametrize(("norm", "clip"), [(None, None), ("head", None), ("projection", 0.8)])
@pytest.mark.parametrize(
    ("sequences", "group", "kv_heads", "size"), [([(0, 1), (31, 1), (7, 1)], 2, 3, 10), ([(3, 37)], 5, 1, 16)]
)
def test_norms_clipping_and_rope_match_float64_and_only_the_new_positions_are_written(
    sequences, group, kv_heads, size, norm, clip, dtype
):
    assert_attention_matches(sequences, group, kv_heads, size, 999, dtype, norm, clip)


@each_dtype
@pytest.mark.parametrize(
    ("sequences", "group", "kv_heads", "size", "window", "page"),
    [
        ([(0, 1), (200, 1), (63, 1), (64, 1)], 3, 1, 10, 999, 16),  # the long ones are split
        ([(600, 1)], 1, 2, 128, 400, 128),
        ([(5, 1), (40, 1)], 17, 1, 16, 7, 16),  # a group larger than a tile
        ([(70, 45)], 3, 2, 24, 999, 32),
        ([(0, 150)], 1, 1, 16, 9, 128),  # tokens that see nothing of their first tile
        ([(90, 60)], 1, 1, 16, 70, 16),  # tiles at both edges of the window, and whole ones between
        ([(33, 1), (0, 20), (50, 3)], 2, 1, 16, 999, 16),  # decode and prefill in one step
    ],
)
def test_attention_matches_float64_and_reads_only_the_live_cache(sequences, group, kv_heads, size, window, page, dtype):
    assert_attention_matches(sequences, group, kv_heads, size, window, dtype, page=page)


@pytest.mark.parametrize(("sequences", "padding"), [([(20, 1), (0, 0)], 1), ([(20, 5)], 3)])
def test_padding_leaves_the_cache_alone(sequences, padding):
    assert_attention_matches(sequences, 2, 1, 16, 999, DTYPES[0], padding=padding)


def test_split_attention_gives_the_same_bits_whichever_part_finishes_last():
    found, operands = assert_attention_matches([(300, 1)], 2, 1, 16, 999, DTYPES[0])
    for _ in range(1 if DEVICE == "cpu" else 200):
        assert torch.equal(attention(*operands), found)


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.thorough)])
def test_attention_of_any_shape_matches_float64(examples):
    problems = st.tuples(
        st.one_of(
            st.lists(st.tuples(st.integers(0, 200), new), min_size=1, max_size=3)
            for new in (st.just(1), st.integers(1, 70))
        ),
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
