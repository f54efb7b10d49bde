"""Makes the whole model from a trace of one layer of each kind, since tracing takes half a second a layer."""

from collections.abc import Sequence
from typing import cast

import onnx_ir as ir
from onnx_ir.passes import common as passes

CACHES = ("key_cache", "value_cache")


def unroll(model: ir.Model, kinds: Sequence[int], sparse: Sequence[bool]) -> None:
    """Layer i becomes a copy of traced layer `kinds[i]`. `sparse` says which of the traced layers have a router."""
    graph = model.graph
    inputs, outputs = ({value.name: value for value in values} for values in (graph.inputs, graph.outputs))
    weights = dict(graph.initializers)
    gains = [*(f"layers.{kind}.input_layernorm.weight" for kind in range(len(sparse))), "norm.weight"]
    norms = [weights[name].consumers()[0] for name in gains]
    residuals = [_inputs(norm)[0] for norm in norms]  # before each traced layer, and after the last
    probes = _parts(outputs["probes"])
    routers = iter(_parts(outputs["router_logits"]) if any(sparse) else ())
    evidence = [
        [*probes[2 * kind : 2 * kind + 2], *([next(routers)] if has else [])] for kind, has in enumerate(sparse)
    ]
    traced_nodes = list(graph)

    del graph.inputs[-2 * len(sparse) :], graph.outputs[1:]
    for name in weights:
        if name.startswith("layers."):
            del graph.initializers[name]

    x, gathered = residuals[0], []
    for layer, kind in enumerate(kinds):
        copies = {residuals[kind]: x}
        for name, weight in weights.items():
            if name.startswith(f"layers.{kind}."):
                copies[weight] = _like(weight, f"layers.{layer}.{name.split('.', 2)[2]}")
                graph.initializers.add(copies[weight])
        for cache in CACHES:
            copies[inputs[f"{cache}.{kind}"]] = _like(inputs[f"{cache}.{kind}"], f"{cache}.{layer}")
            graph.inputs.append(copies[inputs[f"{cache}.{kind}"]])

        updated = [outputs[f"updated_{cache}.{kind}"] for cache in CACHES]
        needed = _ancestors([residuals[kind + 1], *updated, *evidence[kind]], stop=residuals[kind])
        for node in traced_nodes:
            # What does not depend on the layer, such as positions and shapes, stays shared.
            if node in needed and node.op_type != "Shape" and any(value in copies for value in node.inputs):
                graph.append(_copy(node, copies, layer))
        for cache, value in zip(CACHES, updated, strict=True):
            copies[value].name = f"updated_{cache}.{layer}"
            graph.outputs.append(copies[value])
        x = copies[residuals[kind + 1]]
        gathered.append([copies[value] for value in evidence[kind]])

    norms[-1].replace_input_with(0, x)
    for traced in list(inputs.values())[3:]:  # the number of rows may be read from any cache's shape
        traced.replace_all_uses_with(graph.inputs[3])
    _add_output(graph, outputs["probes"], [part for parts in gathered for part in parts[:2]])
    if any(sparse):
        _add_output(graph, outputs["router_logits"], [part for parts in gathered for part in parts[2:]])
    passes.RemoveUnusedNodesPass()(model)
    graph.sort()
    passes.NameFixPass()(model)


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _parts(joined: ir.Value) -> list[ir.Value]:
    node = joined.producer()
    return _inputs(node) if node is not None and node.op_type == "Concat" else [joined]


def _like(value: ir.Value, name: str) -> ir.Value:
    shape = None if value.shape is None else value.shape.copy()
    return ir.Value(name=name, shape=shape, type=None if value.dtype is None else ir.TensorType(value.dtype))


def _ancestors(values: list[ir.Value], stop: ir.Value) -> set[ir.Node]:
    found: set[ir.Node] = set()
    while values:
        value = values.pop()
        if value is not stop and (node := value.producer()) is not None and node not in found:
            found.add(node)
            values += _inputs(node)
    return found


def _copy(node: ir.Node, copies: dict[ir.Value, ir.Value], layer: int) -> ir.Node:
    results = [_like(value, f"{value.name}.{layer}") for value in node.outputs]
    given = [None if value is None else copies.get(value, value) for value in node.inputs]
    copies.update(zip(node.outputs, results, strict=True))
    name = f"{node.name}.{layer}"
    return ir.node(node.op_type, given, node.attributes, domain=node.domain, outputs=results, name=name)


def _add_output(graph: ir.Graph, traced: ir.Value, parts: Sequence[ir.Value]) -> None:
    leading = list(traced.shape or ())[:-1]
    whole = _like(traced, str(traced.name))
    whole.shape = ir.Shape([*leading, sum(cast(Sequence[int], part.shape)[-1] for part in parts)])
    graph.append(ir.node("Concat", parts, {"axis": -1}, outputs=[whole]))
    graph.outputs.append(whole)
