"""Works out from a lowered model what it asks of a GPU."""

import onnx_ir as ir

from moeforge.engines.job import Job
from moeforge.runtime.gpu_backend import capacity, transfer_bytes
from moeforge.runtime.manifest import LEAST_CAPABILITY, GpuPlan

LOOKED_UP = ("cos", "sin")  # a token reads one row of these, and of embeddings that are not also the head


def plan_gpu(model: ir.Model, job: Job, chunk: int) -> GpuPlan:
    """Without the activations, which only a compiler can know."""
    size = job.dimensions
    weights = {name: tensor.nbytes for name, value in model.graph.initializers.items() if (tensor := value.const_value)}
    tied = not any(name.startswith("lm_head") for name in weights)
    read = sum(
        length * size.top_k // size.experts if ".experts." in name else length
        for name, length in weights.items()
        if name not in LOOKED_UP and (tied or not name.startswith("embed_tokens"))
    )
    row = 2 * size.layers * size.kv_heads * capacity(size.context) * size.head_size * 2
    transfers = sum(transfer_bytes(size, max(chunk, job.max_batch)).values())
    capability = job.target.capability or LEAST_CAPABILITY[job.half]
    return GpuPlan(capability, job.half, sum(weights.values()) + transfers + row, row, read, activation_bytes={})
