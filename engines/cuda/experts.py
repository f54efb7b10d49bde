"""Experts become one MoE or QMoE, in the form that their CUDA kernels take."""

from typing import Any

import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype

from moeforge.engines.cpu.experts import kernel_attributes, kernel_matrices
from moeforge.engines.cuda.weight_format import add_quantized
from moeforge.engines.graph_edits import (
    add_node,
    expert_bits,
    initializer,
    inputs,
    integers,
    nodes,
    producer,
    replace,
    width,
)
from moeforge.engines.narrow import narrow_weight

LEAST_WIDTH, WIDTH_MULTIPLE = 16, 8
QUANTIZED_WIDTH_MULTIPLE = 64  # the tile in which QMoE interleaves its codes
BLOCK = 32
NEVER = -1e4  # a logit that loses to every chosen expert's, and is finite in float16


def fuse_experts(model: ir.Model, bits: int | None, half: ir.DataType) -> list[str]:
    experts = list(nodes(model, "Experts"))
    widths = [width(weight) for node in experts for weight in inputs(node)[3:]]
    if any(size < LEAST_WIDTH or size % WIDTH_MULTIPLE for size in widths):
        return [
            f"Every expert runs, at 16 bits: their widths are not multiples of {WIDTH_MULTIPLE} from {LEAST_WIDTH}."
        ]
    quantizable = bool(widths) and not any(size % QUANTIZED_WIDTH_MULTIPLE for size in widths)
    for node in experts:
        _fuse(model, node, expert_bits(node, bits) if bits and quantizable else None, half)
    if bits and not quantizable:
        return [
            f"The weights stay at 16 bits: int{bits} on CUDA applies to experts "
            f"whose widths are multiples of {QUANTIZED_WIDTH_MULTIPLE}."
        ]
    return []


def _fuse(model: ir.Model, node: ir.Node, bits: int | None, half: ir.DataType) -> None:
    x, weights, chosen, gate_up, down = inputs(node)
    route = producer(weights)
    attributes: dict[str, Any] = kernel_attributes(route, renormalize=1)
    operands: list[ir.Value | None] = [
        add_node(node, "Cast", [value], to=half)[0] for value in (x, _decided_logits(node, route, weights, chosen))
    ]
    for name, matrix in kernel_matrices(gate_up, down, bits).items():
        if bits:  # the kernel takes scales only in its input's type
            operands += [*add_quantized(model, name, matrix, bits, BLOCK, to_torch_dtype(half)), None]  # no bias
        else:
            narrow_weight(weight := initializer(model, name, matrix), half)
            operands += [weight, None]
    if bits:  # by default it would take these codes for ones that are already interleaved
        attributes |= {"expert_weight_bits": bits, "block_size": BLOCK, "weights_prepacked": 0}

    (mixed,) = add_node(node, f"com.microsoft::{'QMoE' if bits else 'MoE'}", operands, **attributes)
    (y,) = add_node(node, "Cast", [mixed], to=ir.DataType.FLOAT)
    if not route.attributes["renormalize"].as_int():
        # QMoE's `router_weights`, which does this on the CPU, is ignored on CUDA.
        (total,) = add_node(node, "ReduceSum", [weights, integers(node, -1)])
        (y,) = add_node(node, "Mul", [y, total])
    replace(node.outputs[0], y)


def _decided_logits(node: ir.Node, route: ir.Node, weights: ir.Value, chosen: ir.Value) -> ir.Value:
    """The kernels route on 16-bit logits. These leave them no choice but the one made in float32."""
    (shape,) = add_node(node, "Shape", route.inputs)
    (never,) = add_node(node, "ConstantOfShape", [shape], value=ir.tensor([NEVER], ir.DataType.FLOAT))
    return add_node(node, "ScatterElements", [never, chosen, *add_node(node, "Log", [weights])], axis=1)[0]
