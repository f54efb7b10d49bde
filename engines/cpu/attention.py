"""Rope, both cache updates and attention become one GroupQueryAttention."""

import onnx_ir as ir

from moeforge.engines.graph_edits import add_node, inputs, integers, made_by, nodes, producer, replace, width

HEAD_MULTIPLE = 8
ROTARY_HEAD_MULTIPLE = 16  # otherwise the kernel loads, and fails at its first run


def fuse_attention(model: ir.Model, context: int) -> list[str]:
    attentions = list(nodes(model, "CachedAttention"))
    head_size = width(inputs(attentions[0])[1])
    if head_size % HEAD_MULTIPLE:
        return [f"Attention is not fused: the head size {head_size} is not a multiple of {HEAD_MULTIPLE}."]
    lengths = _lengths(attentions[0])
    for attention in attentions:
        _fuse(attention, head_size, context, lengths)
    return []


def _lengths(attention: ir.Node) -> list[ir.Value]:
    """The kernel's terms: each row's last position, and the length of the longest row."""
    (positions,) = add_node(attention, "Cast", [attention.inputs[3]], to=ir.DataType.INT32)
    (last,) = add_node(attention, "ReduceMax", [positions, integers(attention, 1)], keepdims=0)
    (furthest,) = add_node(attention, "ReduceMax", [last], keepdims=0)
    (one,) = add_node(attention, "Constant", [], value=ir.tensor(1, ir.DataType.INT32))
    return [last, *add_node(attention, "Add", [furthest, one])]


def _fuse(attention: ir.Node, head_size: int, context: int, lengths: list[ir.Value]) -> None:
    query, keys, values, _ = inputs(attention)
    key_cache, key, _ = inputs(producer(keys))
    value_cache, value, _ = inputs(producer(values))
    heads = {"num_heads": width(query) // head_size, "kv_num_heads": width(key) // head_size}

    tables: list[ir.Value] = []
    if head_size % ROTARY_HEAD_MULTIPLE == 0:
        query, *tables, _ = inputs(producer(query))
        key = inputs(producer(key))[0]
    projected: list[ir.Value | None] = [query, key, value]
    if all(made_by(part, "Split") for part in (query, key, value)):
        projected = [producer(query).inputs[0], None, None]

    window = attention.attributes["window"].as_int()
    fused = add_node(
        attention,
        "com.microsoft::GroupQueryAttention",
        [*projected, key_cache, value_cache, *lengths, *tables],
        outputs=3,
        scale=attention.attributes["scale"].as_float(),
        local_window_size=window if window < context else -1,
        do_rotary=int(bool(tables)),
        **heads,
    )
    for old, new in zip((attention.outputs[0], keys, values), fused, strict=True):
        replace(old, new)
