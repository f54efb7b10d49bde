"""Inputs and comparisons for the kernels' tests, which run on the GPU if there is one, and else on the interpreter."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from moeforge.triton_ops.launching import INTERPRETED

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


def assert_close(found, expected, dtype, roundings=1):
    """Each row within that many roundings to `dtype`, or for float32 the noise of its sums. NaN never passes."""
    assert found.shape == expected.shape
    error = (found.cpu().double() - expected).norm(dim=-1)
    limit = roundings * max(torch.finfo(dtype).eps / 2, 2e-6) * expected.norm(dim=-1)
    assert (error <= limit).all(), f"{(error / limit).max():.3g} times the limit"
