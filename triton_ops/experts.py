"""The `Experts` op: picks the kernels for the number of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moeforge.triton_ops.expert_weights import Matrices
from moeforge.triton_ops.gathered_experts import gathered_experts
from moeforge.triton_ops.grouped_experts import grouped_experts


class Room(NamedTuple):
    """All that the kernels write. A caller that may not allocate, as a TensorRT plugin may not, brings its own."""

    out: Tensor  # [N, D] float32
    hidden: Tensor  # [N, K, F] in the type of x
    results: Tensor  # [N, K, D] in the type of x
    groups: Tensor  # [E, N + 1] int32


def experts(
    x: Tensor,
    shares: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    scales: Sequence[Tensor] = (),
    room: Room | None = None,
) -> Tensor:
    """[N, D] -> the weighted sum of each token's chosen experts, which must be distinct. See `Matrices` for formats."""
    (tokens, size), top_k = x.shape, chosen.shape[1]
    count, width = gate_up.shape[0], gate_up.shape[1] // 2
    out, hidden, results, groups = room or Room(
        x.new_empty(tokens, size, dtype=torch.float32),
        x.new_empty(tokens, top_k, width),
        x.new_empty(tokens, top_k, size),
        x.new_empty(count, tokens + 1, dtype=torch.int32),
    )
    gate_up_scales, down_scales = scales or (None, None)
    matrices = Matrices.of(gate_up, gate_up_scales, size), Matrices.of(down, down_scales, width)
    # Up to here few tokens share an expert, so grouping them would save less than its two further launches cost.
    if tokens == 1 or 2 * tokens * top_k <= count:
        gathered_experts(x, shares, chosen, *matrices, hidden, out)
    else:
        grouped_experts(x, shares, chosen, *matrices, hidden, results, groups, out)
    return out
