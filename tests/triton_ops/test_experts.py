"""Routing and the experts' kernels, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.engines.gpu_experts import packed_codes
from moeforge.engines.quantize import quantize
from moeforge.export.lazy_weight import LazyWeight
from moeforge.triton_ops import grouped_experts
from moeforge.triton_ops.experts import experts
from moeforge.triton_ops.routing import top_k_route
from tests.triton_ops.tensors import DTYPES, assert_close, each_dtype, on_any_device, placed

pytestmark = on_any_device


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 64, 8), (37, 5, 3), (3, 130, 7), (2, 1, 1), (4, 6, 6)])
def test_routing_is_softmax_then_top_k(tokens, count, top_k, renormalize):
    logits = 3 * torch.randn(tokens, count, generator=torch.manual_seed(0)) + 100
    expected, best = logits.double().softmax(-1).topk(top_k)
    weights, chosen = top_k_route(placed(logits), top_k, renormalize)
    assert chosen.tolist() == best.tolist()
    assert_close(weights, expected / expected.sum(-1, keepdim=True) if renormalize else expected, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_and_nan_still_choose_distinct_real_experts():
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[1, 2, 2, 1, 2], [nan] * 5, [nan, 0, 1, nan, 2], [-inf, -inf, 0, -inf, -inf]])
    weights, chosen = top_k_route(placed(logits), 3, renormalize=True)
    assert chosen.tolist() == [[1, 2, 4], [0, 1, 2], [4, 2, 1], [2, 0, 1]]
    assert weights.isnan().all(-1).tolist() == [False, True, True, False]


def stored(matrices, dtype, bits, block):
    """What the kernels are given, and the float64 weights that it stands for."""
    if not bits:
        return matrices.to(dtype), None, matrices.to(dtype).double()
    weight = LazyWeight.of_matrices(lambda: iter(matrices), matrices.shape)
    quantized = quantize(weight, bits, block, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    packed, codes, scales = (
        torch.cat(list(part.pieces())).view(*matrices.shape[:2], -1)
        for part in (packed_codes(quantized), quantized.codes, quantized.scales)
    )
    return packed, scales, codes.double() * scales.double().repeat_interleave(block, -1)


def assert_experts_match(chosen, count, size, width, dtype, bits=0, block=1):
    torch.manual_seed(0)
    x, shares = torch.randn(len(chosen), size).to(dtype), torch.rand(chosen.shape)
    gate_up, gate_up_scales, first = stored(torch.randn(count, 2 * width, size) / size**0.5, dtype, bits, block)
    down, down_scales, second = stored(torch.randn(count, size, width) / width**0.5, dtype, bits, block)
    expected = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(count):
        token, rank = torch.where(chosen == expert)
        gate, up = (x[token].double() @ first[expert].T).chunk(2, -1)
        expected[token] += shares[token, rank, None] * (gate * gate.sigmoid() * up @ second[expert].T)
        if not len(token):  # an expert that nobody chose must not be read
            for part in (gate_up_scales, down_scales) if bits else (gate_up, down):
                part[expert] = torch.nan

    scales = [placed(gate_up_scales), placed(down_scales)] if bits else []
    operands = [*map(placed, (x, shares, chosen.int(), gate_up, down)), scales]
    found = experts(*operands)
    assert_close(found, expected, dtype, roundings=3)
    return found, operands


def random_choices(tokens, count, top_k):
    return torch.rand(tokens, count, generator=torch.manual_seed(1)).topk(top_k).indices


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "size", "width"),
    [
        (1, 5, 3, 67, 45),
        (2, 13, 3, 35, 301),
        (1, 2, 1, 2100, 9),
        (1, 9, 9, 21, 530),
        (7, 5, 3, 131, 45),
        (50, 3, 2, 70, 67),
    ],
)
def test_experts_of_odd_sizes_match_float64(tokens, count, top_k, size, width, dtype):
    assert_experts_match(random_choices(tokens, count, top_k), count, size, width, dtype)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize(("bits", "block"), [(8, 32), (8, 16), (4, 32), (4, 16)])
def test_quantised_experts_match_their_codes_times_their_scales(bits, block, tokens, dtype):
    assert_experts_match(random_choices(tokens, 3, 2), 3, 5 * block, 3 * block, dtype, bits, block)


@each_dtype
@pytest.mark.parametrize(("tokens", "picks"), [(2, [6]), (33, [6]), (260, [3]), (70, [6, 0])])
def test_all_tokens_may_choose_the_same_experts_and_leave_the_rest_empty(tokens, picks, dtype):
    assert_experts_match(torch.tensor([picks] * tokens), 7, 24, 17, dtype)


def test_groups_carry_on_across_the_sorts_tiles(monkeypatch):
    monkeypatch.setattr(grouped_experts, "SORT_TILE_PAIRS", 32)
    assert_experts_match(random_choices(45, 4, 2), 4, 24, 17, DTYPES[0])


def test_hoppers_own_tiles_match_float64(monkeypatch):
    if grouped_experts.capability() not in (0, grouped_experts.HOPPER):
        pytest.skip("this GPU has too little shared memory")
    monkeypatch.setattr(grouped_experts, "capability", lambda: grouped_experts.HOPPER)
    assert_experts_match(random_choices(200, 3, 2), 3, 264, 136, DTYPES[0])


@pytest.mark.parametrize("tokens", [1, 40])
def test_every_run_gives_the_same_bits(tokens):
    found, operands = assert_experts_match(random_choices(tokens, 4, 3), 4, 64, 32, DTYPES[0])
    assert torch.equal(experts(*operands), found)


@st.composite
def problems(draw):
    count = draw(st.integers(1, 9))
    chosen = random_choices(draw(st.integers(1, 4) | st.integers(1, 150)), count, draw(st.integers(1, count)))
    bits, block = draw(st.sampled_from([(0, 1), (8, 16), (8, 32), (4, 16), (4, 32)]))
    size, width = (block * draw(st.integers(-(-16 // block), 160 // block)) for _ in range(2))
    return chosen, count, size, width, draw(st.sampled_from(DTYPES)), bits, block


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.thorough)])
def test_experts_of_any_shape_match_float64(examples):
    @settings(max_examples=examples)
    @given(problems())
    def matches(problem):
        assert_experts_match(*problem)

    matches()
