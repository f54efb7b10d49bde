"""What runs each fused operator.

An entry of `OPERATORS` is called once, with the node's weights and settings by name. It returns the function that each
step calls, with the node's other inputs by name. Every activation is [N, width].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moeforge.triton_ops.attention import attention
from moeforge.triton_ops.decode_attention import arrival_counters
from moeforge.triton_ops.experts import expert_matrices
from moeforge.triton_ops.matrix import Matrix, dequantize
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.paged_cache import Batch, PagedCache
from moeforge.triton_ops.projection import add_norm_project, project
from moeforge.triton_ops.rope import Rope
from moeforge.triton_ops.sparse_block import SparseBlock

Function = Callable[..., Any]
Weight = Tensor | Matrix  # floats, or the result of a `Quantized` node


def _matrix(weight: Weight) -> Matrix:
    return weight if isinstance(weight, Matrix) else Matrix.of_floats(weight)


def _gather(half: torch.dtype, matrix: Weight, axis: int) -> Function:
    table = _matrix(matrix)
    return lambda rows: dequantize(table, torch.float32, rows)


def _add_norm(
    half: torch.dtype,
    gain: Tensor,
    matrix: Weight,
    multiplier: float,
    epsilon: float,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Function:
    weight = _matrix(matrix)

    def run(update: Tensor, residual: Tensor | None = None) -> tuple[Tensor, ...]:
        return add_norm_project(AddNorm(update, residual, gain, multiplier, epsilon), half, weight, bias, dtype or half)

    return run


def _head(half: torch.dtype, **operands: Any) -> Function:
    """Logits stay in float32. In bfloat16, those near 20 would be rounded to the nearest 0.125."""
    return _add_norm(half, **operands, dtype=torch.float32)


def _project(half: torch.dtype, matrix: Weight, bias: Tensor | None = None) -> Function:
    weight = _matrix(matrix)
    dtype = torch.float32 if weight.bits == 32 else half  # the gate of a shared expert
    return lambda x: project(x.to(dtype), weight, bias, dtype)


def _attention(
    half: torch.dtype,
    cos: Tensor,
    sin: Tensor,
    scale: float,
    window: int,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    epsilon: float = 0.0,
    clip: float | None = None,
) -> Function:
    arrivals = arrival_counters(cos.device)

    def run(qkv: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        cache = PagedCache.of(keys, values)
        heads = qkv.shape[1] // cache.head_size - 2 * cache.kv_heads
        by_head = query_gain is not None and len(query_gain) == cache.head_size
        rope = Rope(heads, cos, sin, query_gain, key_gain, by_head, epsilon, clip)
        return attention(qkv, rope, batch, cache, scale, window, arrivals)

    return run


def _sparse_block(
    half: torch.dtype,
    matrix: Weight,
    gain: Tensor,
    router: Tensor,
    gate_up: Tensor,
    down: Tensor,
    multiplier: float,
    epsilon: float,
    top_k: int,
    renormalize: int,
    bias: Tensor | None = None,
    **scales: Tensor,
) -> Function:
    before_routing = _matrix(matrix), bias, multiplier, gain, epsilon
    matrices = expert_matrices(gate_up, down, *scales.values())
    return SparseBlock(*before_routing, _matrix(router), top_k, bool(renormalize), *matrices)


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def _in_torch(function: Function) -> Function:
    """For an operator whose inputs are numbered."""

    def prepare(half: torch.dtype, **fixed: Any) -> Function:
        settings = {name: value for name, value in fixed.items() if not name.isdigit()}
        weights = {name: value for name, value in fixed.items() if name.isdigit()}

        def run(**activations: Tensor) -> Any:
            inputs = weights | activations
            return function(*(inputs[str(index)] for index in range(len(inputs))), **settings)

        return run

    return prepare


OPERATORS: dict[str, Function] = {
    "Gather": _gather,
    "AddNorm": _add_norm,
    "Attention": _attention,
    "SparseBlock": _sparse_block,
    "Head": _head,
    # Dense layers and shared experts.
    "Project": _project,
    "SwiGlu": _in_torch(_swiglu),
    "Sigmoid": _in_torch(torch.sigmoid),
    "Mul": _in_torch(torch.mul),
    "Add": _in_torch(torch.add),
    # The gate's evidence.
    "MatMul": _in_torch(torch.mm),
    "Concat": _in_torch(lambda *parts, axis: torch.cat(parts, axis)),
}
