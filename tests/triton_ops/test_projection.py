"""The residual addition, its norm and the projections, against float64."""

import pytest
import torch

from moeforge.triton_ops.matrix import dequantize
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.projection import add_norm_project, project
from tests.triton_ops.tensors import assert_close, each_dtype, on_any_device, placed, stored

pytestmark = on_any_device


@each_dtype
@pytest.mark.parametrize("is_router", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "is_first"),
    [(1, 67, 301, False), (1, 8300, 9, True), (65, 67, 21, False), (3, 2100, 21, True)],
)
def test_the_sum_its_norm_and_their_projection_match_float64(tokens, width, outputs, is_first, is_router, dtype):
    torch.manual_seed(0)
    update = (300 * torch.randn(tokens, width)).to(dtype)  # whose square overflows float16
    residual, gain = None if is_first else 100 * torch.randn(tokens, width), torch.rand(width) + 0.5
    result = torch.float32 if is_router else dtype
    (matrix, weight), bias = stored(torch.randn(outputs, width), result), torch.randn(outputs)
    total = 0.7 * update.double() + (0 if is_first else residual)
    normed = total / (total.square().mean(-1, keepdim=True) + 500).sqrt() * gain

    terms = AddNorm(placed(update), placed(residual), placed(gain), multiplier=0.7, epsilon=500.0)
    found = add_norm_project(terms, dtype, matrix, placed(bias), result)
    assert_close(found[0], total, torch.float32)
    assert_close(found[1], normed, dtype)
    assert_close(found[2], normed @ weight.T + bias, result, roundings=2)


@each_dtype
@pytest.mark.parametrize(("width", "outputs"), [(67, 301), (8192, 5), (20000, 5)])
def test_one_token_is_projected_at_any_width(width, outputs, dtype):
    torch.manual_seed(0)
    x, (matrix, weight) = torch.randn(1, width).to(dtype), stored(torch.randn(outputs, width), dtype)
    assert_close(project(placed(x), matrix, None, dtype), x.double() @ weight.T, dtype)


@each_dtype
@pytest.mark.parametrize("tokens", [2, 70, 260])
@pytest.mark.parametrize(("bits", "block"), [(8, 32), (8, 16)])
def test_a_quantised_projection_matches_its_codes_times_its_scales(bits, block, tokens, dtype):
    torch.manual_seed(0)
    x, bias = torch.randn(tokens, 5 * block).to(dtype), torch.randn(37)
    matrix, weight = stored(torch.randn(37, 5 * block), dtype, bits, block)
    assert_close(project(placed(x), matrix, placed(bias), dtype), x.double() @ weight.T + bias, dtype, roundings=2)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_codes_are_multiplied_in_full_float32_at_any_size_of_activation(size, bits):
    torch.manual_seed(0)
    x, (matrix, weight) = size * torch.randn(1, 96), stored(torch.randn(50, 96), torch.float32, bits, 32)
    assert_close(project(placed(x), matrix, None, torch.float32), x.double() @ weight.T, torch.float32)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 70])
def test_logits_are_not_rounded_to_16_bits(tokens, dtype):
    torch.manual_seed(0)
    x, (matrix, weight) = torch.randn(tokens, 67).to(dtype), stored(torch.randn(45, 67), dtype)
    assert_close(project(placed(x), matrix, None, torch.float32), x.double() @ weight.T, torch.float32)


@pytest.mark.parametrize(("bits", "block"), [(0, 1), (8, 16)])
def test_embeddings_are_looked_up_exactly(bits, block):
    matrix, weight = stored(torch.randn(9, 2064, generator=torch.manual_seed(0)), torch.float16, bits, block)
    ids = torch.tensor([8, 0, 3, 3], dtype=torch.int32)
    assert_close(dequantize(matrix, torch.float32, placed(ids)), weight[ids], torch.float32)
