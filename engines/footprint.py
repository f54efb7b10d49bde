"""Works out from a spec alone how large a model is, and what each precision needs."""

from dataclasses import dataclass

import torch

from moeforge.engines.cpu.build import CHUNK
from moeforge.engines.quantize import BLOCK_SIZES, INT8_BLOCK
from moeforge.engines.targets import EXPERT_BITS
from moeforge.engines.triton_build import CHUNK as TRITON_CHUNK
from moeforge.export.decoder import Decoder
from moeforge.export.spec import DecoderSpec

FLOAT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
GATE_BYTES = 10**9  # the libraries, and activations
GPU_WORKING_BYTES = 5 * 10**8  # engines, buffers and a chunk's activations
CPU_WORKING_BYTES = 3 * 10**8  # Python, the compiler and a chunk's activations
SCALE_BYTES = 2


@dataclass(frozen=True)
class Census:
    """Numbers of weights."""

    total: int
    experts: int
    active: int  # read for each token
    vocabulary: int
    embeddings: int
    largest_layer: int
    cache_per_position: int


def take_census(spec: DecoderSpec) -> Census:
    with torch.device("meta"):
        decoder = Decoder(spec, context=1)
    total = sum(parameter.numel() for parameter in decoder.parameters())
    per_expert = [3 * spec.hidden * mlp.width for mlp in spec.sparse_layers]
    experts = sum(size * mlp.experts for size, mlp in zip(per_expert, spec.sparse_layers, strict=True))
    chosen = sum(size * mlp.top_k for size, mlp in zip(per_expert, spec.sparse_layers, strict=True))
    embeddings = spec.vocabulary * spec.hidden
    return Census(
        total=total,
        experts=experts,
        active=total - experts + chosen - (0 if spec.tied_embeddings else embeddings),
        vocabulary=spec.vocabulary,
        embeddings=embeddings,
        largest_layer=max(sum(parameter.numel() for parameter in layer.parameters()) for layer in decoder.layers),
        cache_per_position=2 * len(spec.layers) * spec.kv_heads * spec.head_size,
    )


def weight_bytes(census: Census, precision: str, backend: str = "cpu") -> int:
    """At int4 only the experts have 4 bits; a few sensitive layers may not. The other matrices have 8 on our own
    kernels, and 16 on TensorRT and ONNX Runtime."""
    if precision in FLOAT_BYTES:
        return census.total * FLOAT_BYTES[precision]
    on_cpu_at_8 = 1 + SCALE_BYTES / INT8_BLOCK
    per_expert_weight = EXPERT_BITS[precision] / 8 + SCALE_BYTES / max(BLOCK_SIZES)
    if backend == "cpu" and precision == "int8":
        per_expert_weight = on_cpu_at_8
    per_other_weight = {"cpu": on_cpu_at_8, "triton": 1 + SCALE_BYTES / max(BLOCK_SIZES)}.get(backend, 2)
    others = (census.total - census.experts) * per_other_weight
    return round(census.experts * per_expert_weight + others)


def running_bytes(census: Census, precision: str, backend: str, context: int) -> int:
    """With one full row of the cache, in the memory of the device that runs the engine."""
    weights, cache = weight_bytes(census, precision, backend), census.cache_per_position * context
    quantized = precision in EXPERT_BITS
    if backend == "cpu":
        return weights + (2 if quantized else 4) * cache + CPU_WORKING_BYTES
    widened_in_prefill = 2 * census.largest_layer if quantized else 0
    return weights + 2 * cache + widened_in_prefill + GPU_WORKING_BYTES


def building_bytes(census: Census, precision: str, backend: str) -> int:
    """RAM at the gate, which holds a CPU engine and then one layer and the embeddings of the float32 reference."""
    reference = 4 * (2 * census.largest_layer + 3 * census.embeddings)  # loading a layer copies it once
    # Quantised weights and float32 experts stay mapped from their file, which the system can drop and read again.
    engine = 5 * (census.total - census.experts) if (backend, precision) == ("cpu", "fp32") else 0  # repacked
    logits = 2 * 4 * chunk_of(backend) * census.vocabulary  # of one step: in the engine's buffer, and copied out
    return GATE_BYTES + logits + max(reference, engine)


def chunk_of(backend: str) -> int:
    """The most prompt tokens in one step."""
    return TRITON_CHUNK if backend == "triton" else CHUNK
