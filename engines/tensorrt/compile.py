"""Compiles one graph into an engine. Runs as a child process, because TensorRT can abort its host."""

import json
import os
import sys
from pathlib import Path

import onnx_ir as ir

# The range of each named axis: its least, its likeliest and its greatest size.
Ranges = dict[str, tuple[int, int, int]]

FUSED_HEAD_SIZES = (16, 32, 64, 128, 256)


def compile_engine(graph: Path, engine: Path, capability: tuple[int, int], profiles: list[Ranges]) -> None:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"  # read when Polygraphy is imported
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
    from polygraphy.backend.trt import Profile, engine_bytes_from_network, network_from_onnx_bytes
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.VERBOSE  # the level at which TensorRT reports its memory use
    G_LOGGER.colors = False

    model = ir.external_data.load_to_model(ir.load(graph))
    _allow_unfused_attention(model)
    shapes = [Profile() for _ in profiles]
    for shape, ranges in zip(shapes, profiles, strict=True):
        for value in model.graph.inputs:
            assert value.shape is not None
            sizes = [(size,) * 3 if isinstance(size, int) else ranges[str(size)] for size in value.shape]
            shape.add(value.name, *zip(*sizes, strict=True))

    network = network_from_onnx_bytes(ir.to_proto(model).SerializeToString(), strongly_typed=True)
    config = CreateConfigRTX(compute_capabilities=[capability], profiles=shapes)
    engine.write_bytes(engine_bytes_from_network(network, config))


def _allow_unfused_attention(model: ir.Model) -> None:
    """Set only here, because ONNX Runtime refuses the attribute and could not check the graph."""
    cache = next(value for value in model.graph.inputs if value.name == "key_cache.0")
    if cache.shape is not None and cache.shape[3] not in FUSED_HEAD_SIZES:
        for node in model.graph:
            if node.op_type == "Attention":
                node.attributes.add(ir.AttrInt64("TRT_decomposable", 1))


if __name__ == "__main__":
    order = json.load(sys.stdin)
    compile_engine(Path(order["graph"]), Path(order["engine"]), tuple(order["capability"]), order["profiles"])
