"""The `triton` target: the traced graph on our own kernels, which Triton compiles for the GPU at first load."""

from dataclasses import replace

import onnx_ir as ir

from moeforge.engines.gpu_plan import plan_gpu
from moeforge.engines.graph_edits import inputs, lazy_weight, nodes
from moeforge.engines.job import Job
from moeforge.engines.narrow import half_type
from moeforge.engines.store import store_weights
from moeforge.engines.targets import EXPERT_BITS
from moeforge.engines.triton_lower import lower
from moeforge.runtime.manifest import LEAST_TRITON_CAPABILITY, Plan

GRAPH = "model.onnx"
CHUNK = 4096  # each chunk reads nearly every expert, and only long ones give the tensor cores enough to do


def build_triton(model: ir.Model, job: Job) -> Plan:
    from moeforge.engines.triton_tuner import tune_bundle  # only now, since it needs Triton

    plan = lower_and_plan(model, job)
    store_weights(model, job, small_bytes=0)
    ir.save(model, job.folder / GRAPH)
    tune_bundle(plan, job)
    return plan


def lower_and_plan(model: ir.Model, job: Job) -> Plan:
    """Writes nothing, and leaves the weights lazy."""
    chunk = min(CHUNK, job.dimensions.context)
    activations = max(chunk, job.max_batch) * _activation_bytes_per_token(model, job.dimensions.top_k)
    notes = lower(model, half_type(job.half), EXPERT_BITS.get(job.precision))
    gpu = plan_gpu(model, job, chunk)
    gpu = replace(
        gpu,
        capability=LEAST_TRITON_CAPABILITY,
        memory_bytes=gpu.memory_bytes + activations,
        activation_bytes={GRAPH: activations},
    )
    return Plan("triton", chunk, GRAPH, notes=notes, gpu=gpu)


def _activation_bytes_per_token(traced: ir.Model, top_k: int) -> int:
    """An estimate: the 16-bit products of the largest experts, beside four of a layer's widest in float32."""
    downs = [lazy_weight(inputs(node)[4]).shape.numpy() for node in nodes(traced, "Experts")]
    matrices = [value for name, value in traced.graph.initializers.items() if name.endswith("_proj.weight")]
    widest = max(lazy_weight(matrix).shape.numpy()[0] for matrix in matrices)
    return 2 * top_k * max((size + width for _, size, width in downs), default=0) + 4 * 4 * widest
