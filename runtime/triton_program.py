"""Runs the `triton` target's graph, node by node, on our kernels. Every activation is [N, width]."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from moeforge.triton_ops.attention import cached_attention, prompt_attention
from moeforge.triton_ops.experts import experts
from moeforge.triton_ops.norm import AddNorm, add_norm
from moeforge.triton_ops.projection import add_norm_project, project
from moeforge.triton_ops.rope import rope_and_cache
from moeforge.triton_ops.routing import top_k_route


class Past(NamedTuple):
    """The input `past_lengths`."""

    lengths: Tensor  # [B]
    is_empty: bool  # if the host knows that it is, and will not replay the step with other lengths


class Call(NamedTuple):
    function: Callable[..., Any]
    inputs: list[str | None]
    outputs: list[str]
    spent: set[str]  # the values that no later call needs


class TritonProgram:
    def __init__(self, graph: ir.Graph, weights: Mapping[str, Tensor], half: torch.dtype) -> None:
        self._graph, self._weights = graph, weights
        self._operators = OPERATORS | {"AddNorm": partial(_add_norm, half)}
        self._schedules: dict[tuple[str, ...], list[Call]] = {}

    def run(self, inputs: Mapping[str, object], wanted: tuple[str, ...]) -> dict[str, Tensor]:
        """Only queues work for the GPU, and only what the `wanted` outputs need. They are float32."""
        if wanted not in self._schedules:
            self._schedules[wanted] = self._schedule(wanted)
        values: dict[str, Any] = {**self._weights, **inputs}
        for function, operands, outputs, spent in self._schedules[wanted]:
            results = function(*(name and values[name] for name in operands))
            values.update(zip(outputs, results if isinstance(results, tuple) else (results,), strict=True))
            for name in spent:
                del values[name]
        return {name: values[name].float() for name in wanted}

    def _schedule(self, wanted: Sequence[str]) -> list[Call]:
        calls, needed = [], set(wanted)
        for node in reversed(self._graph):
            outputs = [str(value.name) for value in node.outputs]
            if needed.intersection(outputs):
                operands = [None if value is None else value.name for value in node.inputs]
                settings = {name: attribute.value for name, attribute in node.attributes.items()}
                spent = {name for name in (*operands, *outputs) if name} - needed
                calls.append(Call(partial(self._operators[node.op_type], **settings), operands, outputs, spent))
                needed |= spent
        return calls[::-1]


def _add_norm(
    half: torch.dtype,
    update: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    *projection: Tensor,
    multiplier: float,
    epsilon: float,
) -> tuple[Tensor, ...]:
    terms = AddNorm(update, residual, gain, multiplier, epsilon)
    return add_norm_project(terms, half, *projection) if projection else add_norm(terms, half)


def _rope_and_cache(
    qkv: Tensor, keys: Tensor, values: Tensor, past: Past, *tables: Tensor, **settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return rope_and_cache(qkv, keys, values, past.lengths, *tables, **settings), keys, values


def _attend(query: Tensor, keys: Tensor, values: Tensor, past: Past, scale: float, window: int) -> Tensor:
    if past.is_empty and len(query) // len(keys) <= window:
        return prompt_attention(query, keys, values, scale)
    return cached_attention(query, keys, values, past.lengths, scale, window)


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": lambda table, ids, axis: table.index_select(axis, ids),
    "Project": project,
    "RopeAndCache": _rope_and_cache,
    "CachedAttention": _attend,
    "TopKRoute": top_k_route,
    "Experts": lambda x, shares, chosen, gate_up, down, *scales: experts(x, shares, chosen, gate_up, down, scales),
    "SwiGlu": _swiglu,
    "Select": lambda x, positions: x[positions],
    # Around a shared expert.
    "Sigmoid": torch.sigmoid,
    "Mul": torch.mul,
    "Add": torch.add,
    # The gate's evidence.
    "MatMul": torch.mm,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
}
