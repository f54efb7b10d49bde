"""The `Experts` op: picks the kernels for the number of tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from moeforge.triton_ops.gathered_experts import gathered_experts, suits_gathering
from moeforge.triton_ops.grouped_experts import grouped_experts
from moeforge.triton_ops.matrix import Matrix
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.routing import Routing


class Workspace(NamedTuple):
    """All that the kernels write. A caller that may not allocate, as a TensorRT plugin may not, brings its own."""

    out: Tensor  # [N, D] float32
    hidden: Tensor  # [N, K, F] in the type of x
    results: Tensor  # [N, K, D] in the type of x
    groups: Tensor  # [E, N + 1] int32


def expert_matrices(gate_up: Tensor, down: Tensor, *scales: Tensor) -> tuple[Matrix, Matrix]:
    """Of the op's inputs: [E, 2F, D] and [E, D, F], and the scales of both if those are codes."""
    if not scales:
        return Matrix.of_floats(gate_up), Matrix.of_floats(down)
    bits = 8 * gate_up.shape[2] // down.shape[1]
    return Matrix.of_codes(gate_up, scales[0], bits), Matrix.of_codes(down, scales[1], bits)


def experts(x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix, workspace: Workspace | None = None) -> Tensor:
    """[N, D] -> the weighted sum of each token's chosen experts, which must be distinct."""
    tokens, size = x.shape
    out, hidden, results, groups = workspace or Workspace(
        x.new_empty(tokens, size, dtype=torch.float32),
        x.new_empty(tokens, routing.top_k, down.width),
        x.new_empty(tokens, routing.top_k, size),
        x.new_empty(routing.experts, tokens + 1, dtype=torch.int32),
    )
    if suits_gathering(tokens, routing.top_k, routing.experts):
        gathered_experts(AddNorm(x, None, None), routing, None, gate_up, down, hidden, out)
    else:
        grouped_experts(x, routing, gate_up, down, hidden, results, groups, out)
    return out
