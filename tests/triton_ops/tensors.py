"""Inputs and comparisons for the kernels' tests, which run on the GPU if there is one, and else on the interpreter."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from moeforge.engines.gpu_experts import packed_codes
from moeforge.engines.quantize import quantize
from moeforge.export.lazy_weight import LazyWeight
from moeforge.triton_ops.launching import INTERPRETED
from moeforge.triton_ops.matrix import Matrix

DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter's bfloat16 is wrong, and a GPU's float32 products are rounded to TF32.
DTYPES = [torch.float16, torch.float32 if INTERPRETED else torch.bfloat16]
MOAT = 256

if INTERPRETED:  # it spends much of its time on checks for integer overflow, and then ignores their results
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
on_any_device = [] if INTERPRETED else [pytest.mark.gpu]


def placed(tensor):
    """A copy on the device, between values that spoil any result that reads past its ends."""
    if tensor is None:
        return None
    poison = torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
    memory = torch.full((tensor.numel() + 2 * MOAT,), poison, dtype=tensor.dtype, device=DEVICE)
    return memory[MOAT:-MOAT].view(tensor.shape).copy_(tensor)


def stored(weights, dtype, bits=0, block=1):
    """What the kernels are given, and the float64 weights that it stands for."""
    if not bits:
        return Matrix.of_floats(placed(weights.to(dtype))), weights.to(dtype).double()
    weight = LazyWeight.of_matrices(lambda: iter(weights.view(-1, *weights.shape[-2:])), weights.shape)
    quantized = quantize(weight, bits, block, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    packed, codes, scales = (
        torch.cat(list(part.pieces())).view(*weights.shape[:-1], -1)
        for part in (packed_codes(quantized), quantized.codes, quantized.scales)
    )
    exact = codes.double() * scales.double().repeat_interleave(block, -1)
    return Matrix.of_codes(placed(packed), placed(scales), bits), exact


def assert_close(found, expected, dtype, roundings=1):
    """Each row within that many roundings to `dtype`, or for float32 the noise of its sums. NaN never passes."""
    assert found.shape == expected.shape
    error = (found.cpu().double() - expected).norm(dim=-1)
    limit = roundings * max(torch.finfo(dtype).eps / 2, 2e-6) * expected.norm(dim=-1)
    assert (error <= limit).all(), f"{(error / limit).max():.3g} times the limit"
