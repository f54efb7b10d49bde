"""The residual addition, its norm and the projections, against float64."""

import pytest
import torch

from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.projection import add_norm_project, project
from tests.triton_ops.tensors import assert_close, each_dtype, on_any_device, placed

pytestmark = on_any_device


@each_dtype
@pytest.mark.parametrize("is_router", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "is_first"),
    [(1, 67, 301, False), (1, 2100, 9, True), (35, 67, 21, False), (3, 2100, 21, True)],
)
def test_the_sum_its_norm_and_their_projection_match_float64(tokens, width, outputs, is_first, is_router, dtype):
    torch.manual_seed(0)
    update = (300 * torch.randn(tokens, width)).to(dtype)  # whose square overflows float16
    residual, gain = None if is_first else 100 * torch.randn(tokens, width), torch.rand(width) + 0.5
    weight, bias = torch.randn(outputs, width).to(torch.float32 if is_router else dtype), torch.randn(outputs)
    total = 0.7 * update.double() + (0 if is_first else residual)
    normed = total / (total.square().mean(-1, keepdim=True) + 500).sqrt() * gain

    terms = AddNorm(placed(update), placed(residual), placed(gain), multiplier=0.7, epsilon=500.0)
    found = add_norm_project(terms, dtype, placed(weight), placed(bias))
    assert_close(found[0], total, torch.float32)
    assert_close(found[1], normed, dtype)
    assert_close(found[2], normed @ weight.double().T + bias, weight.dtype, roundings=2)


@each_dtype
@pytest.mark.parametrize(("width", "outputs"), [(67, 301), (8192, 5), (20000, 5)])
def test_one_token_is_projected_at_any_width(width, outputs, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(1, width).to(dtype), torch.randn(outputs, width).to(dtype)
    assert_close(project(placed(x), placed(weight)), x.double() @ weight.double().T, dtype)
