"""Lowers the traced graph for the CPU: onto our own kernels if it is quantised, else onto ONNX Runtime's."""

import json
from collections.abc import Mapping
from dataclasses import asdict

import onnx_ir as ir

from moeforge.engines.cpu.attention import fuse_attention
from moeforge.engines.cpu.buffers import share_buffers
from moeforge.engines.cpu.experts import fuse_experts
from moeforge.engines.cpu.instructions import write_program
from moeforge.engines.cpu.norms import fuse_norms
from moeforge.engines.graph_edits import expert_bits, initializer, inputs, nodes, projections, tidy, width
from moeforge.engines.job import Job
from moeforge.engines.quantize import BLOCK_SIZES, INT8_BLOCK, block_size
from moeforge.engines.store import store_weights
from moeforge.engines.targets import EXPERT_BITS
from moeforge.runtime.cpu.program import CPU_KERNELS, PROGRAM
from moeforge.runtime.manifest import Plan

GRAPH = "model.onnx"
CHUNK = 512


def build_cpu(model: ir.Model, job: Job) -> Plan:
    chunk = min(CHUNK, job.dimensions.context)
    if job.precision not in EXPERT_BITS:
        return Plan("cpu", chunk, GRAPH, notes=_for_onnx_runtime(model, job))

    bits = EXPERT_BITS[job.precision]
    experts = {matrix: expert_bits(node, bits) for node in nodes(model, "Experts") for matrix in inputs(node)[3:]}
    widths = {width(matrix) for matrix in (*experts, *(matrix for *_, matrix in projections(model)))}
    if block_size(*widths) is None:
        note = f"The weights stay in float32: their widths are not all multiples of {min(BLOCK_SIZES)}."
        return Plan("cpu", chunk, GRAPH, notes=[note, *_for_onnx_runtime(model, job)])
    return Plan(CPU_KERNELS, chunk, PROGRAM, notes=_for_kernels(model, job, experts))


def _for_onnx_runtime(model: ir.Model, job: Job) -> list[str]:
    notes = fuse_attention(model, job.dimensions.context)
    fuse_experts(model)
    fuse_norms(model)
    model.opset_imports["com.microsoft"] = 1
    tidy(model)
    store_weights(model, job)
    ir.save(model, job.folder / GRAPH)
    return notes


def _for_kernels(model: ir.Model, job: Job, experts: Mapping[ir.Value, int]) -> list[str]:
    def format_of(matrix: ir.Value) -> tuple[int, int]:
        # The other matrices are few, and far more sensitive.
        if experts.get(matrix) == 4:
            bits, block = 4, block_size(*map(width, experts))  # the block that calibration rounded for
        else:
            bits, block = 8, INT8_BLOCK if width(matrix) % INT8_BLOCK == 0 else block_size(width(matrix))
        assert block is not None
        return bits, block

    program, weights = write_program(model, format_of)
    (job.folder / PROGRAM).write_text(json.dumps(asdict(share_buffers(program))), "utf-8")

    holder = ir.Model(ir.Graph([], [], nodes=[]), ir_version=model.ir_version)
    for name, tensor in weights.items():
        initializer(holder, name, tensor)
    store_weights(holder, job, small_bytes=0)
    if job.precision == "int4" and not experts:
        return ["This is the same as int8: only experts get 4 bits, and the model has none."]
    return []
