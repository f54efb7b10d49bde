"""Each residual addition and the norm after it become one SkipSimplifiedLayerNormalization."""

import onnx_ir as ir

from moeforge.engines.graph_edits import add_node, inputs, made_by, nodes, producer, replace


def fuse_norms(model: ir.Model) -> None:
    for norm in nodes(model, "RMSNormalization"):
        total, gain = inputs(norm)
        if not made_by(total, "Add"):
            continue
        normed, mean, deviation, new_total = add_node(
            norm,
            "com.microsoft::SkipSimplifiedLayerNormalization",
            [*producer(total).inputs, gain],
            outputs=4,
            epsilon=norm.attributes["epsilon"].as_float(),
        )
        mean.name = deviation.name = ""  # omitted
        replace(norm.outputs[0], normed)
        replace(total, new_total)
