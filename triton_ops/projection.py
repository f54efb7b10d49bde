"""Dense projections: cuBLAS for several tokens, and for one a kernel that also does the norm before it.

At one token a launch costs as much as reading several megabytes, and a norm reads only kilobytes.
So each program of the projection works the norm out again.
"""

import contextlib
from collections.abc import Iterator

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, tiles
from moeforge.triton_ops.norm import AddNorm, add_norm, outputs_for, sum_and_norm

TILE_BYTES = 32768  # of whole rows: 128 for each thread
WARPS = 8


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, in the weight's type."""
    if _takes_kernel(x, weight):
        return _project_one(weight, bias, (x, None, None, 1.0, 0.0), None, None)
    with _float32_sums():
        return functional.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))


def add_norm_project(
    terms: AddNorm, dtype: torch.dtype, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_norm`, and the projection of its norm. A float32 weight, such as a router's, is given the norm unrounded."""
    if _takes_kernel(terms.update, weight):
        total, normed = outputs_for(terms, dtype)
        return total, normed, _project_one(weight, bias, terms, total, normed)
    unrounded = None if weight.dtype == dtype else torch.empty_like(terms.update, dtype=torch.float32)
    total, normed = add_norm(terms, dtype, unrounded)
    return total, normed, project(normed if unrounded is None else unrounded, weight, bias)


@contextlib.contextmanager
def _float32_sums() -> Iterator[None]:
    """By default torch lets cuBLAS add up the parts of a split product in 16 bits."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction = before


def _takes_kernel(x: Tensor, weight: Tensor) -> bool:
    return len(x) == 1 and weight.shape[1] * weight.element_size() <= TILE_BYTES


def _project_one(
    weight: Tensor, bias: Tensor | None, terms: tuple[object, ...], total: Tensor | None, normed: Tensor | None
) -> Tensor:
    outputs, width = weight.shape
    out = weight.new_empty(1, outputs)
    rows = min(TILE_BYTES // (padded(width) * weight.element_size()), padded(outputs))
    launch(
        _project,
        (tiles(outputs, rows),),
        *(weight, bias, out, total, normed, *terms, width, outputs, rows, padded(width)),
        num_warps=WARPS,
    )
    return out


@jit
def _project(
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    norms: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    multiplier: tl.constexpr,
    epsilon: tl.constexpr,
    width: tl.constexpr,
    outputs: tl.constexpr,
    output_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """With no gain there is no norm, and `update` is the input itself."""
    output = tl.program_id(0) * output_tile + tl.arange(0, output_tile)
    column = tl.arange(0, tile)[None, :]
    row = tl.minimum(output, outputs - 1).to(tl.int64)[:, None]
    weights = tl.load(weight + row * width + column, column < width, other=0)
    await_inputs(overlap)  # only now, so that the weights arrive while the kernel before this one ends

    if gain is None:
        x = tl.load(update + column, column < width, other=0).to(tl.float32)
    else:
        total, x = sum_and_norm(update, residual, gain, multiplier, epsilon, width, 0, column)
        if tl.program_id(0) == 0:
            tl.store(totals + column, total, column < width)
            tl.store(norms + column, x, column < width)
    sums = tl.sum(weights.to(tl.float32) * x, 1)
    if bias is not None:
        sums += tl.load(bias + output, output < outputs)
    tl.store(out + output, sums, output < outputs)
