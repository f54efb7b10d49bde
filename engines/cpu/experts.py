"""Routing and experts become one MoE or QMoE."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from moeforge.engines.cpu.weight_format import INT8_ACTIVATIONS, add_quantized
from moeforge.engines.graph_edits import (
    add_node,
    initializer,
    inputs,
    lazy_weight,
    nodes,
    producer,
    replace,
    width,
)
from moeforge.engines.quantize import BLOCK_SIZES, block_size
from moeforge.export.lazy_weight import LazyWeight

ROUTER_WEIGHTS_INPUT = 14


def fuse_experts(model: ir.Model, bits: int | None) -> list[str]:
    notes = set()
    if bits == 4 and not any(nodes(model, "Experts")):
        notes.add("This is the same as int8: only experts get 4 bits, and the model has none.")
    for node in nodes(model, "Experts"):
        x, weights, _, gate_up, down = inputs(node)
        route = producer(weights)
        (logits,) = inputs(route)
        renormalize = route.attributes["renormalize"].as_int()
        matrices = kernel_matrices(gate_up, down)
        attributes = kernel_attributes(route, renormalize)

        operands: list[ir.Value | None] = [x, logits]
        if bits and (block := block_size(width(gate_up), width(down))):
            op_type = "QMoE"
            attributes |= {
                "expert_weight_bits": bits,
                "block_size": block,
                "accuracy_level": INT8_ACTIVATIONS,
            }
            for name, matrix in matrices.items():
                operands += [*add_quantized(model, name, matrix, bits, block), None]  # no bias
            if not renormalize:
                # QMoE renormalises whatever its attribute says, unless it is handed the weights.
                operands += [None] * (ROUTER_WEIGHTS_INPUT - len(operands))
                operands += add_node(node, "Softmax", [logits])
        else:
            op_type = "MoE"
            for name, matrix in matrices.items():
                operands += [initializer(model, name, matrix), None]
            if bits:
                notes.add(f"The experts stay in float32: their widths are not multiples of {min(BLOCK_SIZES)}.")
        (mixed,) = add_node(node, f"com.microsoft::{op_type}", operands, **attributes)
        replace(node.outputs[0], mixed)
    return sorted(notes)


def kernel_matrices(gate_up: ir.Value, down: ir.Value) -> dict[str, LazyWeight]:
    """The experts as MoE and QMoE read them, under the names that they are stored by."""
    return {f"{gate_up.name}.interleaved": _interleaved(lazy_weight(gate_up)), f"{down.name}": lazy_weight(down)}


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
