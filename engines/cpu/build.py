"""Lowers the traced graph onto ONNX Runtime's fused CPU kernels, and writes it."""

import onnx_ir as ir

from moeforge.engines.cpu.attention import fuse_attention
from moeforge.engines.cpu.experts import fuse_experts
from moeforge.engines.cpu.norms import fuse_norms
from moeforge.engines.cpu.projections import quantize_embeddings, quantize_projections
from moeforge.engines.graph_edits import tidy
from moeforge.engines.job import Job
from moeforge.engines.store import store_weights
from moeforge.engines.targets import EXPERT_BITS
from moeforge.runtime.manifest import Plan

GRAPH = "model.onnx"
CHUNK = 512


def build_cpu(model: ir.Model, job: Job) -> Plan:
    context = job.dimensions.context
    bits = EXPERT_BITS.get(job.precision)
    notes = fuse_attention(model, context) + fuse_experts(model, bits)
    fuse_norms(model)
    if bits:
        notes += quantize_projections(model)
        quantize_embeddings(model)
    model.opset_imports["com.microsoft"] = 1
    tidy(model)

    store_weights(model, job)
    ir.save(model, job.folder / GRAPH)
    return Plan(backend="cpu", chunk=min(CHUNK, context), graph=GRAPH, notes=notes)
