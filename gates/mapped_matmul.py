"""Multiplies by a matrix that stays on disk."""

import torch
from torch import Tensor

BLOCK_WEIGHTS = 2**21  # widened at a time: 8 MB, which the allocator reuses


def mapped_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32, whatever the type that the weight is stored in."""
    blocks = weight.split(max(1, BLOCK_WEIGHTS // weight.shape[1]))
    return torch.cat([x @ block.float().T for block in blocks], dim=-1)
