"""Builds a prefill and a decode engine."""

from dataclasses import replace

import onnx_ir as ir
import torch

from moeforge.engines.errors import BuildError
from moeforge.engines.gpu_plan import plan_gpu
from moeforge.engines.job import Job
from moeforge.engines.store import store_weights
from moeforge.engines.tensorrt.child import compile_in_child
from moeforge.engines.tensorrt.compile import Order, Ranges, fuses_attention
from moeforge.engines.tensorrt.lower import engine_graph, lower
from moeforge.runtime.caches import cache_folder
from moeforge.runtime.compatibility import installed
from moeforge.runtime.gpu_backend import capacity
from moeforge.runtime.manifest import Plan, engine_of
from moeforge.runtime.weight_file import map_weights

CHUNK = 512
PREFILL, DECODE = "prefill.onnx", "decode.onnx"
# For matrix products, whatever their size. TensorRT-RTX was seen to take 16.4 MB; mainline is given
# two of the 32 MiB workspaces that cuBLAS asks for on Hopper.
WORKSPACE_BYTES = {"tensorrt-rtx": 20 * 10**6, "tensorrt": 72 * 10**6}


def write_graphs(model: ir.Model, job: Job) -> Plan:
    size = job.dimensions
    chunk = min(CHUNK, size.context)
    # With more rows than this, gathering each row's experts reads more bytes than reading all once.
    gathers = size.experts and job.experts == "standard"
    decode_rows = min(job.max_batch, size.experts // size.top_k) if gathers else job.max_batch

    notes = lower(model, job)
    if not fuses_attention(size.head_size):
        notes.append(f"Attention is not fused: TensorRT has no kernel for a head size of {size.head_size}.")
    store_weights(model, job)
    ir.save(engine_graph(model, "dense"), job.folder / PREFILL)
    ir.save(engine_graph(model, "sparse"), job.folder / DECODE)
    return Plan(job.target.backend, chunk, PREFILL, DECODE, decode_rows, notes, plan_gpu(model, job, chunk))


def compile_engines(plan: Plan, job: Job) -> Plan:
    target = job.target
    assert plan.gpu is not None
    assert target.capability is not None
    timings = cache_folder() / "timings" / f"{target.name}-{installed(target.backend)}"
    activations = {}
    for graph, ranges in profiles(plan, job.max_batch).items():
        engine = engine_of(graph)
        files = str(job.folder / graph), str(job.folder / engine)
        plugins, threads = job.experts == "plugin", torch.get_num_threads()
        order = Order(*files, target.backend, target.capability, ranges, str(timings), plugins, threads)
        activations[engine] = compile_in_child(order, job.progress(f"Compiling {engine} for {target.name}"))
    _expect_no_copies(activations[engine_of(DECODE)], plan, job)

    # Each engine holds its kernels and its own copy of the float32 weights, which the plan has counted once.
    embedded = sum((job.folder / engine).stat().st_size for engine in activations)
    memory = plan.gpu.memory_bytes + embedded + max(activations.values())
    gpu = replace(plan.gpu, capability=target.capability, memory_bytes=memory, activation_bytes=activations)
    return replace(plan, backend=target.backend, gpu=gpu)


def profiles(plan: Plan, max_batch: int) -> dict[str, list[Ranges]]:
    """The shapes that each graph is compiled for, in ascending order of rows."""
    one = (1, 1, 1)
    prompt: Ranges = {"rows": one, "tokens": (1, plan.chunk, plan.chunk), "wanted": (1, 1, plan.chunk)}
    many_rows: Ranges = {"rows": (1, max_batch, max_batch), "tokens": one, "wanted": one}
    few_rows: Ranges = {"rows": (1, 1, plan.decode_rows), "tokens": one, "wanted": one}
    return {PREFILL: [prompt, many_rows] if max_batch > plan.decode_rows else [prompt], DECODE: [few_rows]}


def _expect_no_copies(activation_bytes: int, plan: Plan, job: Job) -> None:
    """Were Gather not fused into the sums after it, decode would still be right, but slow."""
    size = job.dimensions
    if not size.experts or job.experts == "plugin":
        return
    weights = map_weights(job.folder)
    down = next(w for name, w in weights.items() if "experts.down_proj" in name and not name.endswith(".scales"))
    smallest_copy = size.top_k * down.data.nbytes // size.experts
    mask_and_logits = 16 * capacity(size.context) + 8 * size.vocabulary
    # Unfused attention widens and repeats one layer's cache.
    attention = 0 if fuses_attention(size.head_size) else 64 * size.kv_heads * capacity(size.context) * size.head_size
    limit = WORKSPACE_BYTES[job.target.backend] + plan.decode_rows * (mask_and_logits + attention + smallest_copy // 2)
    if activation_bytes > limit:
        raise BuildError(
            f"TensorRT copies weights as it decodes: it takes {activation_bytes / 1e6:.0f} MB for activations, "
            f"where {limit / 1e6:.0f} MB is enough. Install the {job.target.backend} that moeforge's "
            "constraints.txt names, or use `--target cuda`."
        )
