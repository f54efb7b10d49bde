"""Rounds a matrix to 4 bits a column at a time, and lets the columns still to come make up for each error.

This is the method of GPTQ (Frantar and others, 2022), in the form that needs one Cholesky factor and no inverse.
Shape letters: M matrices, R rows, C columns.
"""

import itertools

import torch
from torch import Tensor

from moeforge.engines.quantize import block_scales

STRETCHES = (1.03, 1.0, 0.97, 0.94, 0.91)  # of a block's plain scale: another may fit its weights better
MOST_SHIFT = 0.9  # steps by which a weight may be moved before it is rounded, so that a gate can still tell a fault
GROUPS = (256, 16)  # columns that take the errors of those before them in one product


def round_with_compensation(weights: Tensor, moments: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Takes [M, R, C], and the positive definite second moments of each matrix's inputs, [M, C, C].

    Returns codes and bfloat16 scales. Each block's largest weight gets the code -8,
    so that `quantize` finds the same codes again in the values that they stand for.
    """
    energy = moments.diagonal(dim1=1, dim2=2)
    blocks = weights.unflatten(2, (-1, block))
    scales = _best_scales(blocks, energy.unflatten(1, (1, -1, block))) * blocks.any(3)
    steps = scales.float().where(scales != 0, torch.finfo(torch.float32).tiny).unsqueeze(3).expand_as(blocks)
    highest = torch.full_like(blocks, 7).scatter_(3, (blocks / steps).argmin(3, keepdim=True), -8)

    # The columns that matter most go first, while there are many left to make up for them.
    order = energy.argsort(dim=1, descending=True, stable=True)
    each = torch.arange(len(weights), device=weights.device).unsqueeze(1)
    columns, steps, highest = (part.flatten(2).mT[each, order].contiguous() for part in (blocks, steps, highest))
    feedback = _feedback(moments[each.unsqueeze(2), order.unsqueeze(2), order.unsqueeze(1)])
    codes = _round_columns(columns, steps, highest, feedback)
    return codes.to(torch.int8)[each, order.argsort(dim=1)].mT.contiguous(), scales


def _best_scales(blocks: Tensor, energy: Tensor) -> Tensor:
    plain = block_scales(blocks, 4, torch.float32)
    candidates = torch.stack([plain * stretch for stretch in STRETCHES]).bfloat16()
    losses = []
    for scales in candidates.float():
        in_steps = blocks / scales.unsqueeze(3)
        losses.append(in_steps.sub_(in_steps.round().clamp_(-8, 7)).square_().mul_(energy).sum(3) * scales.square())
    return candidates.gather(0, torch.stack(losses).min(0, keepdim=True).indices)[0]


def _feedback(moments: Tensor) -> Tensor:
    """[M, C, C]: row j has the share of each earlier column's error that column j takes on."""
    factor: Tensor = torch.linalg.cholesky(moments.flip(1, 2)).flip(1, 2).mT
    return (factor / factor.diagonal(dim1=1, dim2=2).unsqueeze(2)).contiguous()


def _round_columns(columns: Tensor, steps: Tensor, highest: Tensor, feedback: Tensor) -> Tensor:
    """All but the feedback are [M, C, R]."""
    codes, errors, shifts = torch.empty_like(columns), torch.empty_like(columns), torch.zeros_like(columns)
    for j in range(columns.shape[1]):
        for outer, size in itertools.pairwise((columns.shape[1], *GROUPS, 1)):
            if j % size == 0 and j % outer:
                earlier, group = slice(j - j % outer, j), slice(j, j + size)
                shifts[:, group] += feedback[:, group, earlier] @ errors[:, earlier]
        wanted = (shifts[:, j] / steps[:, j]).clamp_(-MOST_SHIFT, MOST_SHIFT).addcdiv_(columns[:, j], steps[:, j])
        torch.minimum(wanted.round_().clamp_(min=-8), highest[:, j], out=codes[:, j])
        torch.addcmul(columns[:, j], codes[:, j], steps[:, j], value=-1, out=errors[:, j])
    return codes
