"""Lowers the traced graph onto ONNX Runtime's fused CUDA kernels, and writes it."""

import onnx_ir as ir

from moeforge.engines.cpu.attention import fuse_attention
from moeforge.engines.cpu.build import CHUNK, GRAPH
from moeforge.engines.cpu.norms import fuse_norms
from moeforge.engines.cuda.experts import fuse_experts
from moeforge.engines.gpu_plan import plan_gpu
from moeforge.engines.graph_edits import nodes, tidy
from moeforge.engines.job import Job
from moeforge.engines.narrow import half_type, narrow, narrow_input, widen_output
from moeforge.engines.store import store_weights
from moeforge.engines.targets import EXPERT_BITS
from moeforge.engines.tensorrt.lower import spell_out
from moeforge.runtime.manifest import Plan

ATTENTION_CACHES = (3, 4)
ATTENTION_FLOATS = (0, 1, 2, 7, 8)  # query, key, value, cos and sin


def build_cuda(model: ir.Model, job: Job) -> Plan:
    context, half = job.dimensions.context, half_type(job.half)
    notes = fuse_attention(model, context) + fuse_experts(model, EXPERT_BITS.get(job.precision), half)
    fuse_norms(model)
    model.opset_imports["com.microsoft"] = 1
    tidy(model)
    narrow(model, half)
    _narrow_fused_attention(model, half)
    tidy(model)

    store_weights(model, job)
    spell_out(model, "dense")  # for shapes that the kernels refuse: the sparse body's loop would run on the CPU
    ir.save(model, job.folder / GRAPH)
    chunk = min(CHUNK, context)
    return Plan("cuda", chunk, GRAPH, notes=notes, gpu=plan_gpu(model, job, chunk))


def _narrow_fused_attention(model: ir.Model, half: ir.DataType) -> None:
    """On CUDA the kernel has no float32 form."""
    for node in nodes(model, "GroupQueryAttention"):
        for index, value in enumerate(node.inputs):
            if value is not None and index in ATTENTION_FLOATS:
                narrow_input(node, index, half)
            elif value is not None and index in ATTENTION_CACHES:
                value.type = ir.TensorType(half)
        for cache in node.outputs[1:]:
            cache.type = ir.TensorType(half)
        widen_output(node, half)
