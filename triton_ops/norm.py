"""The addition to the residual stream, and the RMSNorm after it."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, tiles, token_tile


class AddNorm(NamedTuple):
    """The terms of `norm(residual + multiplier * update) * gain`."""

    update: Tensor  # [N, D]
    residual: Tensor | None  # [N, D] float32; None at the embeddings
    gain: Tensor | None  # [D]; None if there is no norm
    multiplier: float = 1.0
    epsilon: float = 0.0


def add_norm(terms: AddNorm, dtype: torch.dtype, unrounded: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The sum in float32, and its norm in `dtype`. `unrounded` is given the norm in float32 too."""
    tokens, width = terms.update.shape
    total, normed = outputs_for(terms, dtype)
    tile = token_tile(width)
    launch(
        _add_norm,
        (tiles(tokens, tile),),
        *(terms, total, normed, unrounded, tokens, width, tile, padded(width)),
        num_warps=4 if width <= 2048 else 8,
    )
    return total, normed


def outputs_for(terms: AddNorm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.empty_like(terms.update, dtype=torch.float32), torch.empty_like(terms.update, dtype=dtype)


@jit
def sum_and_gain(
    terms: AddNorm, width: tl.constexpr, token: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sum, and the sum times the gain. Both are [tokens, columns] in float32, and zero past the width."""
    total = tl.load(terms.update + token * width + column, column < width, other=0).to(tl.float32) * terms.multiplier
    if terms.residual is not None:
        total += tl.load(terms.residual + token * width + column, column < width, other=0)
    gained = total
    if terms.gain is not None:
        gained *= tl.load(terms.gain + column, column < width, other=0)
    return total, gained


@jit
def inverse_rms(squares: tl.tensor, width: tl.constexpr, epsilon: tl.constexpr) -> tl.tensor:
    """What the norm multiplies by, given the sum of the squares. It may be applied after a projection."""
    return tl.rsqrt(squares / width + epsilon)


@jit
def _add_norm(
    terms: AddNorm,
    totals: tl.tensor,
    norms: tl.tensor,
    unrounded: tl.tensor,
    tokens: tl.tensor,
    width: tl.constexpr,
    token_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    token = tl.program_id(0) * token_tile + tl.arange(0, token_tile)[:, None]
    column = tl.arange(0, tile)[None, :]
    total, gained = sum_and_gain(terms, width, tl.minimum(token, tokens - 1), column)
    normed = gained * inverse_rms(tl.sum(total * total, 1, keep_dims=True), width, terms.epsilon)
    at, inside = token * width + column, (token < tokens) & (column < width)
    tl.store(totals + at, total, inside)
    tl.store(norms + at, normed, inside)
    if unrounded is not None:
        tl.store(unrounded + at, normed, inside)
