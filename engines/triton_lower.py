"""Lowers the traced graph to the operators of runtime/triton/, each of which is a kernel or a few."""

import onnx_ir as ir

from moeforge.engines.gpu_experts import MATRICES, attach_for_kernels, packed_codes, quantize_experts, scale_type
from moeforge.engines.graph_edits import (
    add_node,
    initializer,
    inputs,
    lazy_weight,
    made_by,
    nodes,
    producer,
    projections,
    replace,
    tidy,
    width,
)
from moeforge.engines.narrow import narrow_weight
from moeforge.engines.quantize import BLOCK_SIZES, block_size, quantize


def lower(model: ir.Model, half: ir.DataType, expert_bits: int | None) -> list[str]:
    """Returns notes on where it left the fast path."""
    for node in nodes(model, "Reshape"):  # the kernels see every activation as [N, width]
        node.outputs[0].replace_all_uses_with(inputs(node)[0])
    tidy(model)
    for node in nodes(model, "Experts"):
        for index in MATRICES:
            narrow_weight(inputs(node)[index], half)
    is_sparse = any(nodes(model, "Experts"))
    notes = quantize_experts(model, expert_bits, half, attach_for_kernels) if is_sparse else []
    narrow_weight(model.graph.initializers["embed_tokens.weight"], half)

    _fuse_projections(model, half)
    if expert_bits:
        notes += _quantize_dense(model, half)
    for fuse in (_fuse_attention, _fuse_swiglu, _fuse_head, _fuse_norms):
        fuse(model)
        tidy(model)
    for value in (output for node in model.graph for output in node.outputs if not output.is_graph_output()):
        value.type = value.shape = None  # they were the traced graph's
    model.functions.clear()
    return notes


def _fuse_projections(model: ir.Model, half: ir.DataType) -> None:
    for node, x, weight in list(projections(model)):
        narrow_weight(weight, half)
        result, bias = node.outputs[0], None
        for user in node.outputs[0].consumers():
            if user.op_type == "Add" and inputs(user)[1].is_initializer():
                result, bias = user.outputs[0], inputs(user)[1]
        replace(result, *add_node(node, "moeforge::Project", [x, weight, bias]))
    for node in nodes(model, "Gemm"):  # routers, and the gates of shared experts, which stay in float32
        replace(node.outputs[0], *add_node(node, "moeforge::Project", inputs(node)))


def _quantize_dense(model: ir.Model, half: ir.DataType) -> list[str]:
    """Every projection but the routers', to 8 bits. Beside 4-bit experts they are most of what a token reads."""
    matrices = dict.fromkeys(inputs(node)[1] for node in nodes(model, "Project") if inputs(node)[1].dtype == half)
    first, left = model.graph[0], []
    for matrix in matrices:
        if (block := block_size(width(matrix))) is None:
            left.append(matrix.name)
            continue
        quantized = quantize(lazy_weight(matrix), 8, block, scale_type(half))
        codes = initializer(model, f"{matrix.name}.int8", packed_codes(quantized))
        scales = initializer(model, f"{matrix.name}.scales", quantized.scales)
        matrix.replace_all_uses_with(add_node(first, "moeforge::Quantized", [codes, scales], bits=8)[0])
    reason = f"their widths are not multiples of {min(BLOCK_SIZES)}"
    return [f"{left[0]} and {len(left) - 1} more dense matrices stay at 16 bits: {reason}."] if left else []


def _fuse_attention(model: ir.Model) -> None:
    for attention in nodes(model, "CachedAttention"):
        query, keys, values, _ = inputs(attention)
        key_cache, key, past_lengths = inputs(producer(keys))
        query, cos, sin, _ = inputs(producer(query))
        key, settings, gains = inputs(producer(key))[0], {}, []
        if made_by(query, "Clip"):
            settings["clip"] = _number(inputs(producer(query))[2])
            query, key = (inputs(producer(part))[0] for part in (query, key))
        if made_by(query, "RMSNormalization"):
            settings["epsilon"] = producer(query).attributes["epsilon"].as_float()
            gains = [inputs(producer(part))[1] for part in (query, key)]
            query = inputs(producer(query))[0]
        qkv, value_cache = inputs(producer(query))[0], inputs(producer(values))[0]

        operands = [qkv, key_cache, value_cache, past_lengths, cos, sin, *gains]
        fused = add_node(attention, "moeforge::RopeAndCache", operands, outputs=3, **settings)
        for old, new in zip(inputs(attention)[:3], fused, strict=True):
            replace(old, new)
        attention.replace_input_with(3, past_lengths)


def _fuse_swiglu(model: ir.Model) -> None:
    """Of dense layers and shared experts."""
    for split in nodes(model, "Split"):
        (product,) = split.outputs[1].consumers()
        replace(product.outputs[0], *add_node(product, "moeforge::SwiGlu", inputs(split)))


def _fuse_head(model: ir.Model) -> None:
    """A multiplier of the logits moves into the last norm's gain, where it costs neither a launch nor a rounding."""
    head = producer(model.graph.outputs[0])
    wanted, multiplier = _unscaled(inputs(head)[0])
    normed = inputs(producer(wanted))[0]
    gain = inputs(producer(normed))[1]
    weight = lazy_weight(gain)
    gain.const_value = weight.map(lambda rows: rows.float() * multiplier, weight.shape.numpy(), weight.torch_dtype)
    head.replace_input_with(0, *add_node(head, "moeforge::Select", [normed, model.graph.inputs[2]]))


def _fuse_norms(model: ir.Model) -> None:
    """Each takes in the addition before it, and the first projection after it."""
    for projection in nodes(model, "Project"):
        if made_by(normed := inputs(projection)[0], "RMSNormalization"):
            _fuse_norm(producer(normed), projection)
    tidy(model)
    for norm in nodes(model, "RMSNormalization"):
        _fuse_norm(norm, None)


def _fuse_norm(norm: ir.Node, projection: ir.Node | None) -> None:
    total, gain = inputs(norm)
    residual, scaled = inputs(producer(total)) if made_by(total, "Add") else (None, total)
    update, multiplier = _unscaled(scaled)
    results = [total, *norm.outputs, *(projection.outputs if projection else ())]
    fused = add_node(
        norm,
        "moeforge::AddNorm",
        [None, residual, gain, *(projection.inputs[1:] if projection else ())],
        outputs=len(results),
        multiplier=multiplier,
        epsilon=norm.attributes["epsilon"].as_float(),
    )
    for old, new in zip(results, fused, strict=True):
        replace(old, new)
    producer(fused[0]).replace_input_with(0, update)  # only now: at the embeddings it is `total` itself


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Undoes the decoder's `scaled`."""
    if not made_by(value, "Mul"):
        return value, 1.0
    x, multiplier = inputs(producer(value))
    return x, _number(multiplier)


def _number(value: ir.Value) -> float:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None, f"{value.name} is not a constant"
    return float(tensor.numpy())
