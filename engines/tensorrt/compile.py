"""Compiles one graph into an engine, with TensorRT-RTX or mainline TensorRT. child.py runs this as a program."""

import importlib
import json
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The range of each named axis: its least, its likeliest and its greatest size.
Ranges = dict[str, tuple[int, int, int]]

PROGRESS = "progress: "  # starts a line of the steps done and the steps in all


@dataclass(frozen=True)
class Order:
    graph: str
    engine: str
    library: str  # tensorrt-rtx or tensorrt
    capability: int
    profiles: list[Ranges]
    timing_cache: str  # only mainline has one: TensorRT-RTX times nothing while it builds
    plugins: bool = False
    threads: int = 1


def fuses_attention(head_size: int) -> bool:
    return 16 <= head_size <= 256 and head_size % 8 == 0


def compile_engine(order: Order) -> None:
    rtx = order.library == "tensorrt-rtx"
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(rtx))  # read when Polygraphy is imported
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
    from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network, network_from_onnx_path
    from polygraphy.logger import G_LOGGER

    trt = importlib.import_module(order.library.replace("-", "_"))
    if order.plugins:
        importlib.import_module("moeforge.runtime.triton_plugins")
    G_LOGGER.module_severity = G_LOGGER.VERBOSE  # the level at which TensorRT reports its memory use
    G_LOGGER.colors = False

    builder, network, parser = network_from_onnx_path(order.graph, strongly_typed=True)
    builder.max_threads = order.threads
    _allow_unfused_attention(trt, network)
    shapes = [Profile() for _ in order.profiles]
    for shape, ranges in zip(shapes, order.profiles, strict=True):
        for tensor in map(network.get_input, range(network.num_inputs)):
            axes = enumerate(tensor.shape)
            sizes = [ranges[tensor.get_dimension_name(axis)] if size < 0 else (size,) * 3 for axis, size in axes]
            shape.add(tensor.name, *zip(*sizes, strict=True))

    settings = {"profiles": shapes, "progress_monitor": _progress_monitor(trt)}
    timings = None if rtx else order.timing_cache
    if timings:
        Path(timings).parent.mkdir(parents=True, exist_ok=True)
        config = CreateConfig(load_timing_cache=timings, **settings)(builder, network)
    else:
        config = CreateConfigRTX(compute_capabilities=[divmod(order.capability, 10)], **settings)(builder, network)
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a step could not be captured as a CUDA graph
    config.clear_flag(trt.BuilderFlag.TF32)  # the routers must stay in float32
    engine = engine_bytes_from_network((builder, network, parser), config, save_timing_cache=timings)
    Path(order.engine).write_bytes(engine)


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    """Set here and not in the graph, because ONNX Runtime refuses the attribute and could not check it."""
    for layer in network:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer  # how these bindings cast
            layer.attention.decomposable = not fuses_attention(layer.get_input(1).shape[3])


def _progress_monitor(trt: Any) -> object:
    steps: dict[str, int] = {}  # of each outermost phase

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, count: int) -> None:
            if parent is None:
                steps[phase] = count

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in steps:
                print(f"{PROGRESS}{step + 1} {steps[phase]}")
            return True  # go on

        def phase_finish(self, phase: str) -> None:
            steps.pop(phase, None)

    return Monitor()


def _end_with_parent() -> None:
    """However the parent ends, the system closes its end of standard input."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    received = Order(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    compile_engine(received)
