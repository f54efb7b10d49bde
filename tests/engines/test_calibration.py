import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from moeforge.engines.calibration import Traffic, round_experts, rounded_weight, sensitive_layers
from moeforge.engines.quantize import quantize
from moeforge.export.lazy_weight import LazyWeight

EXPERTS, HIDDEN, WIDTH = 4, 96, 64


def whole(weight):
    return torch.cat(list(weight.pieces())).reshape(*weight.shape.numpy())


def plainly_rounded(matrices, block=32, scale_type=torch.float32):
    quantized = quantize(LazyWeight.of_matrices(lambda: iter(matrices), matrices.shape), 4, block, scale_type)
    return whole(quantized.codes) * whole(quantized.scales).float().repeat_interleave(block, -1)


def calibrated(gate_up, down, inputs, chosen, block=32, residual=None):
    traffic = Traffic(inputs, chosen, torch.ones(chosen.shape), inputs if residual is None else residual)
    tensors = round_experts(gate_up, down, traffic, block)
    return [whole(rounded_weight(tensors[f"{n}_proj.codes"], tensors[f"{n}_proj.scales"])) for n in ("gate_up", "down")]


def layer(seed, tokens=3000):
    """Weights in bfloat16, where a block's extremes can tie, and inputs that lie mostly in a few directions."""
    torch.manual_seed(seed)
    gate_up, down = (
        torch.randn(EXPERTS, *shape).bfloat16().float() / 8 for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))
    )
    inputs = torch.randn(tokens, 12) @ torch.randn(12, HIDDEN) / 4 + torch.randn(tokens, HIDDEN) / 8
    return gate_up, down, inputs


def error(inputs, source, rounded, expert=0):
    def run(gate_up, down):
        gate, up = (inputs @ gate_up[expert].T).chunk(2, dim=1)
        return (silu(gate) * up) @ down[expert].T

    return (run(*rounded) - run(*source)).norm() / run(*source).norm()


def test_calibration_beats_plain_rounding_on_tokens_that_it_has_not_seen():
    *source, inputs = layer(0)
    seen, unseen = inputs.chunk(2)
    ours = calibrated(*source, seen, torch.arange(len(seen)).remainder(EXPERTS).unsqueeze(1))
    assert error(unseen, source, ours) < 0.75 * error(unseen, source, list(map(plainly_rounded, source)))


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_an_expert_that_saw_next_to_nothing_is_no_worse_than_plainly_rounded(tokens):
    *source, inputs = layer(1)
    ours = calibrated(*source, inputs[:1000], (torch.arange(1000) >= tokens).long().unsqueeze(1))
    unlike = torch.randn(2000, HIDDEN)
    plain = list(map(plainly_rounded, source))
    assert error(inputs[1000:], source, ours) < error(inputs[1000:], source, plain)
    assert error(unlike, source, ours) < 1.15 * error(unlike, source, plain)


def test_a_rare_token_whose_residual_the_expert_cancels_is_served_best():
    *source, inputs = layer(2)
    inputs[:4] = torch.randn(HIDDEN)
    residual, chosen = inputs.clone(), torch.zeros(len(inputs), 1, dtype=torch.long)
    residual[:4] /= 1000
    weighted, unweighted = calibrated(*source, inputs, chosen, residual=residual), calibrated(*source, inputs, chosen)
    assert error(inputs[:1], source, weighted) < 0.5 * error(inputs[:1], source, unweighted)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    block=st.sampled_from([16, 32]),
    scale_type=st.sampled_from([torch.float32, torch.bfloat16]),
    size=st.sampled_from([1e-6, 1.0, 1e3]),
)
def test_every_backends_quantiser_reproduces_the_calibrated_weights(seed, block, scale_type, size):
    gate_up, down, inputs = layer(seed, tokens=200)
    gate_up[1, 3], down[2, :, :32] = 0, 0
    for rounded in calibrated(gate_up * size, down * size, inputs, torch.randint(EXPERTS, (200, 2)), block):
        assert torch.equal(plainly_rounded(rounded, block, scale_type), rounded)
    assert not rounded[2, :, :32].any()


def test_only_layers_that_dwarf_some_tokens_final_residual_are_sensitive():
    final = torch.tensor([400.0, 26.0, 26.0])
    changes = dict.fromkeys(range(24), torch.tensor([50.0, 20.0, 25.0]))
    assert sensitive_layers(changes, final) == []
    assert sensitive_layers(changes | dict.fromkeys((23, 5), torch.tensor([3000.0, 1.0, 1.0])), final) == [5, 23]
    assert sensitive_layers({layer: final * (4 + layer) for layer in range(24)}, final) == [21, 22, 23]
