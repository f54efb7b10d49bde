"""Runs a GPU bundle's graphs on the CPU, under the GPU's own host code, so that a gate can check them with no GPU."""

import ctypes
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from moeforge.engines.graph_edits import add_node, inputs, made_by, nodes, take_as_inputs
from moeforge.engines.narrow import half_type
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.cpu_backend import open_session, session_options
from moeforge.runtime.device import Stripes
from moeforge.runtime.gpu_backend import GpuBackend
from moeforge.runtime.host import free_memory, untouched_zeros
from moeforge.runtime.ort_program import OrtProgram
from moeforge.runtime.weight_file import place_weights


class HostDevice:
    """This machine's memory, as a `Device`."""

    def __init__(self) -> None:
        self._held: list[NDArray[np.uint8]] = []

    def hold(self, array: NDArray[np.uint8]) -> int:
        self._held.append(array)
        return array.ctypes.data

    def free_bytes(self) -> int:
        return free_memory()

    def allocate(self, size: int) -> int:
        return self.hold(untouched_zeros((size,), np.uint8))

    def upload(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, source: int, destination: int, stripes: Stripes) -> None:
        for stripe in range(stripes.runs):
            ctypes.memmove(destination + stripe * stripes.pitch, source + stripe * stripes.pitch, stripes.width)

    def zero(self, address: int, stripes: Stripes) -> None:
        for stripe in range(stripes.runs):
            ctypes.memset(address + stripe * stripes.pitch, 0, stripes.width)


def load_rehearsal(
    bundle: Bundle, max_rows: int, device: HostDevice | None = None, threads: int | None = None
) -> GpuBackend:
    """Float32 arithmetic on the bundle's own weights, which stay mapped from its file."""
    plan = bundle.manifest.plan
    assert plan.gpu is not None
    device = device or HostDevice()
    options = session_options(threads)
    # The default order widens every layer's weights before it uses the first.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    each_run = ort.RunOptions()  # gives back a widened layer, or each graph would keep its own beside the reference's
    each_run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    programs = {}
    for graph in plan.graphs:
        model = ir.load(bundle.folder / graph)
        take_as_inputs(model)  # the `cuda` target's, which ONNX Runtime would read whole
        weights = place_weights(bundle.folder, (str(value.name) for value in model.graph.inputs), device.hold)
        _widen(ir.external_data.load_to_model(model), set(weights), half_type(plan.gpu.half))
        _spare_copies(model)
        session = open_session(ir.to_proto(model).SerializeToString(), options)
        programs[graph] = OrtProgram(session, "cpu", weights, each_run)
    return GpuBackend(bundle.manifest, device, programs, "FLOAT", max_rows, spare_bytes=0)


def _widen(model: ir.Model, weights: set[str], half: ir.DataType) -> None:
    """ONNX Runtime's CPU provider has almost no bfloat16 kernels."""
    for cast in nodes(model, "Cast"):
        if cast.attributes["to"].as_int() == half:
            cast.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
    for cast in nodes(model, "CastLike"):  # it would expand these into nodes that run last, after all the widening
        cast.op_type = "Cast"
        cast.resize_inputs(1)
        cast.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.dtype == half and value.name not in weights:
            value.type = ir.TensorType(ir.DataType.FLOAT)

    wide: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        for index, weight in enumerate(node.inputs):
            if weight is None or weight.name not in weights or weight.dtype != half:
                continue
            if node.op_type == "Gather":  # its few rows are widened by the cast that follows
                node.outputs[0].type = ir.TensorType(half)
            elif node.op_type not in ("Shape", "Cast"):
                if weight not in wide:
                    (wide[weight],) = add_node(node, "Cast", [weight], to=ir.DataType.FLOAT)
                node.replace_input_with(index, wide[weight])


def _spare_copies(model: ir.Model) -> None:
    """Of widened weights, each a gigabyte for OLMoE. The results stay the same."""
    for cast in nodes(model, "Cast"):
        if made_by(dequantized := inputs(cast)[0], "DequantizeLinear"):  # in float32 already
            cast.outputs[0].replace_all_uses_with(dequantized)
    for product in nodes(model, "MatMul"):
        transpose = inputs(product)[1].producer()
        if transpose and transpose.op_type == "Transpose" and _swaps_last_axes(transpose):
            product.replace_input_with(1, transpose.inputs[0])
            product.domain, product.op_type = "com.microsoft", "FusedMatMul"
            product.attributes.add(ir.AttrInt64("transB", 1))
    model.opset_imports["com.microsoft"] = 1
    passes.RemoveUnusedNodesPass()(model)


def _swaps_last_axes(transpose: ir.Node) -> bool:
    return tuple(transpose.attributes["perm"].as_ints()) in ((1, 0), (0, 2, 1))
