"""Routing and experts become one MoE."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from moeforge.engines.graph_edits import add_node, initializer, inputs, lazy_weight, nodes, producer, replace
from moeforge.export.lazy_weight import LazyWeight


def fuse_experts(model: ir.Model) -> None:
    for node in nodes(model, "Experts"):
        x, weights, _, gate_up, down = inputs(node)
        route = producer(weights)
        operands: list[ir.Value | None] = [x, *inputs(route)]
        for name, matrix in kernel_matrices(gate_up, down).items():
            operands += [initializer(model, name, matrix), None]  # no bias
        attributes = kernel_attributes(route, route.attributes["renormalize"].as_int())
        replace(node.outputs[0], *add_node(node, "com.microsoft::MoE", operands, **attributes))


def kernel_matrices(gate_up: ir.Value, down: ir.Value, bits: int | None = None) -> dict[str, LazyWeight]:
    """The experts as MoE and QMoE read them, under the names that they are stored by."""
    interleaved = _interleaved(lazy_weight(gate_up, bits))
    return {f"{gate_up.name}.interleaved": interleaved, f"{down.name}": lazy_weight(down, bits)}


def kernel_attributes(route: ir.Node, renormalize: int) -> dict[str, Any]:
    return {
        "k": route.attributes["top_k"].as_int(),
        "normalize_routing_weights": renormalize,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
    }


def _interleaved(gate_up: LazyWeight) -> LazyWeight:
    """Reorders each expert's rows from all gates then all ups to gate, up, gate, up."""
    shape = gate_up.shape.numpy()

    def experts() -> Iterator[Tensor]:
        pieces: list[Tensor] = []
        for piece in gate_up.pieces():
            pieces.append(piece)
            if sum(map(len, pieces)) == shape[1]:
                yield torch.stack(torch.cat(pieces).chunk(2), dim=1).flatten(0, 1)
                pieces = []

    return LazyWeight.of_matrices(experts, shape)
