"""Joins a bundle's operators into those that one kernel, or one choice among kernels, computes.

This happens at load, so a bundle does not depend on how far the kernels go in fusing.
"""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: dict[str, str]  # operand -> the value that it is given. One that is left out has no entry
    outputs: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)


# What each operator of a bundle calls its inputs. Those of any other are numbered.
OPERANDS = {
    "Quantized": ("codes", "scales"),
    "Gather": ("matrix", "rows"),
    "AddNorm": ("update", "residual", "gain", "matrix", "bias"),
    "Project": ("x", "matrix", "bias"),
    "RopeAndCache": ("qkv", "keys", "values", "batch", "cos", "sin", "query_gain", "key_gain"),
    "Select": ("x", "positions"),
    "TopKRoute": ("logits",),
    "Experts": ("x", "shares", "chosen", "gate_up", "down", "gate_up_scales", "down_scales"),
}


def fused_nodes(graph: ir.Graph) -> list[Node]:
    nodes = [_read(node) for node in graph]
    for fuse in (_fuse_attention, _fuse_sparse_blocks, _fuse_head):
        nodes = fuse(nodes)
    return nodes


def _read(node: ir.Node) -> Node:
    names = OPERANDS.get(node.op_type) or map(str, range(len(node.inputs)))
    inputs = {name: str(value.name) for name, value in zip(names, node.inputs, strict=False) if value is not None}
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    return Node(node.op_type, inputs, tuple(str(value.name) for value in node.outputs), settings)


def _producers(nodes: list[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs}


def _replaced(nodes: list[Node], old: list[Node], new: Node, at: Node) -> list[Node]:
    return [new if node is at else node for node in nodes if node is at or node not in old]


def _fuse_attention(nodes: list[Node]) -> list[Node]:
    producers = _producers(nodes)
    for attend in [node for node in nodes if node.op == "CachedAttention"]:
        rope = producers[attend.inputs["0"]]
        fused = Node("Attention", rope.inputs, attend.outputs, rope.settings | attend.settings)
        nodes = _replaced(nodes, [rope, attend], fused, at=attend)
    return nodes


def _fuse_sparse_blocks(nodes: list[Node]) -> list[Node]:
    """Attention's output projection, the addition and norm after it, the router and the experts."""
    producers = _producers(nodes)
    for experts in [node for node in nodes if node.op == "Experts"]:
        route = producers[experts.inputs["chosen"]]
        norm = producers[route.inputs["logits"]]
        projection = producers[norm.inputs["update"]]
        inputs = projection.inputs | {"residual": norm.inputs["residual"], "gain": norm.inputs["gain"]}
        inputs |= {"router": norm.inputs["matrix"]}
        inputs |= {name: value for name, value in experts.inputs.items() if name.startswith(("gate_up", "down"))}
        fused = Node("SparseBlock", inputs, norm.outputs + experts.outputs, norm.settings | route.settings)
        nodes = _replaced(nodes, [projection, norm, route, experts], fused, at=norm)
    return nodes


def _fuse_head(nodes: list[Node]) -> list[Node]:
    """The last norm and the head. The program selects the positions that get logits itself, and does so earlier."""
    (select,) = (node for node in nodes if node.op == "Select")
    (head,) = (node for node in nodes if node.inputs.get("x") == select.outputs[0])
    norm = _producers(nodes)[select.inputs["x"]]
    fused = Node("Head", norm.inputs | {"matrix": head.inputs["matrix"]}, norm.outputs + head.outputs, norm.settings)
    return _replaced(nodes, [norm, select, head], fused, at=norm)
