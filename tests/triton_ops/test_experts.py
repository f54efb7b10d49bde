"""Routing and the experts' kernels, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.triton_ops import grouped_experts
from moeforge.triton_ops.experts import experts
from moeforge.triton_ops.launching import INTERPRETED
from moeforge.triton_ops.routing import Routing, route
from moeforge.triton_ops.sparse_block import SparseBlock
from moeforge.triton_ops.tuning import Tuning
from tests.triton_ops.tensors import DTYPES, assert_close, each_dtype, on_any_device, placed, stored

pytestmark = on_any_device


def top_k_route(logits, top_k, renormalize):
    return route(logits, Routing.empty(logits, top_k, renormalize))[:2]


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


def expected_experts(x, shares, chosen, gate_up, down):
    expected = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(gate_up)):
        token, rank = torch.where(chosen == expert)
        gate, up = (x[token].double() @ gate_up[expert].T).chunk(2, -1)
        expected[token] += shares[token, rank, None] * (gate * gate.sigmoid() * up @ down[expert].T)
    return expected


def random_experts(count, size, width, dtype, bits, block):
    """The two matrices for the kernels, and the two in float64."""
    shapes = (count, 2 * width, size), (count, size, width)
    return zip(*(stored(torch.randn(shape) / shape[2] ** 0.5, dtype, bits, block) for shape in shapes), strict=True)


def spoil_unchosen(matrices, chosen):
    """An expert that nobody chose must not be read."""
    for matrix in matrices:
        unchosen = sorted(set(range(len(matrix.stored))) - set(chosen.flatten().tolist()))
        (matrix.stored if matrix.scales is None else matrix.scales)[unchosen] = torch.nan


def assert_experts_match(chosen, count, size, width, dtype, bits=0, block=1):
    torch.manual_seed(0)
    x, shares = torch.randn(len(chosen), size).to(dtype), torch.rand(chosen.shape)
    matrices, exact = random_experts(count, size, width, dtype, bits, block)
    spoil_unchosen(matrices, chosen)
    operands = placed(x), Routing(placed(shares), placed(chosen.int()), count, chosen.shape[1]), *matrices
    found = experts(*operands)
    assert_close(found, expected_experts(x, shares, chosen, *exact), dtype, roundings=3)
    return found, operands


def random_choices(tokens, count, top_k):
    return torch.rand(tokens, count, generator=torch.manual_seed(1)).topk(top_k).indices


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "size", "width"),
    [
        (1, 5, 3, 67, 45),
        (2, 13, 3, 35, 301),
        (1, 2, 1, 8300, 9),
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


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("tokens", [1, 12, 50, 230])
def test_every_tiling_that_a_tuner_may_choose_matches_float64(tokens, bits, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(grouped_experts, "capability", lambda: grouped_experts.HOPPER)
    problem = random_choices(tokens, 3, 2), 3, 320 if tokens > 1 else 1088, 64, DTYPES[-1], bits, 32
    with (first := Tuning({})).applied():
        assert_experts_match(*problem)
    for tilings in zip(*(offered[1:] for offered in first.candidates.values())):  # noqa: B905
        with Tuning(dict(zip(first.candidates, tilings, strict=True))).applied():
            assert_experts_match(*problem)


@pytest.mark.parametrize("tokens", [1, 40])
def test_every_run_gives_the_same_bits(tokens):
    found, operands = assert_experts_match(random_choices(tokens, 4, 3), 4, 64, 32, DTYPES[0])
    assert torch.equal(experts(*operands), found)


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "renormalize", "bits"),
    [(1, 70, 3, False, 0), (2, 9, 2, True, 4), (1, 4, 4, True, 8), (5, 6, 2, False, 0)],
)
def test_the_block_after_attention_matches_float64_whether_or_not_the_router_is_folded(
    tokens, count, top_k, renormalize, bits, dtype
):
    torch.manual_seed(0)
    size, attended = 48, 80
    x, residual = torch.randn(tokens, attended).to(dtype), 3 * torch.randn(tokens, size)
    output, exact_output = stored(torch.randn(size, attended) / attended**0.5, dtype, bits and 8, 16)
    router, exact_router = stored(torch.randn(count, size) / size**0.5, torch.float32)
    bias, gain = torch.randn(size), torch.rand(size) + 0.5
    matrices, exact = random_experts(count, size, 32, dtype, bits, 16)

    total = residual + 0.7 * (x.double() @ exact_output.T + bias)
    normed = total / (total.square().mean(-1, keepdim=True) + 0.3).sqrt() * gain
    logits = normed @ exact_router.T
    shares, chosen = logits.softmax(-1).topk(top_k)
    mixed = expected_experts(normed, shares / (shares.sum(-1, keepdim=True) if renormalize else 1), chosen, *exact)
    spoil_unchosen(matrices, chosen)

    block = SparseBlock(output, placed(bias), 0.7, placed(gain), 0.3, router, top_k, renormalize, *matrices)
    found = block(placed(x), placed(residual))
    before_routing = torch.float32 if tokens <= 2 else dtype
    assert_close(found[0], total, before_routing)
    assert_close(found[1], normed, dtype)
    assert_close(found[2], logits, before_routing)
    assert_close(found[3], mixed, dtype, roundings=3)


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
