"""Runs the `triton` target's graph, operator by operator."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from moeforge.runtime.triton.fusion import fused_nodes
from moeforge.runtime.triton.operators import OPERATORS, Function
from moeforge.triton_ops.matrix import Matrix


class Call(NamedTuple):
    op: str
    function: Function
    inputs: dict[str, str]  # operand -> value, of those that are not weights
    outputs: tuple[str, ...]


class TritonProgram:
    def __init__(self, graph: ir.Graph, weights: Mapping[str, Tensor], half: torch.dtype) -> None:
        known: dict[str, Any] = dict(weights)
        self._calls: list[Call] = []
        for node in sorted(fused_nodes(graph), key=lambda node: node.op != "Quantized"):
            fixed = {name: known[value] for name, value in node.inputs.items() if value in known} | node.settings
            if node.op == "Quantized":
                known[node.outputs[0]] = Matrix.of_codes(**fixed)
            else:
                inputs = {name: value for name, value in node.inputs.items() if name not in fixed}
                self._calls.append(Call(node.op, OPERATORS[node.op](half, **fixed), inputs, node.outputs))
        self._last_attention = [call for call in self._calls if call.op == "Attention"][-1]
        self._schedules: dict[tuple[str, ...], list[tuple[Call, set[str]]]] = {}

    def run(self, inputs: Mapping[str, object], wanted: tuple[str, ...], selected: Tensor | None) -> dict[str, Tensor]:
        """Only queues work for the GPU, and only what the `wanted` outputs need. They are float32.

        With `selected`, the outputs are for those tokens alone. No other is computed past the last attention.
        """
        if wanted not in self._schedules:
            self._schedules[wanted] = self._schedule(wanted)
        values: dict[str, Any] = dict(inputs)
        for call, spent in self._schedules[wanted]:
            results = call.function(**{name: values[value] for name, value in call.inputs.items()})
            values.update(zip(call.outputs, results if isinstance(results, tuple) else (results,), strict=True))
            for name in spent:
                del values[name]
            if selected is not None and call is self._last_attention:
                values = {name: value.index_select(0, selected) for name, value in values.items()}
        return {name: values[name] for name in wanted}

    def _schedule(self, wanted: Sequence[str]) -> list[tuple[Call, set[str]]]:
        """Each call, with the values that no later call needs."""
        schedule, needed = [], set(wanted)
        for call in reversed(self._calls):
            if needed.intersection(call.outputs):
                spent = {*call.inputs.values(), *call.outputs} - needed
                schedule.append((call, spent))
                needed |= spent
        return schedule[::-1]
