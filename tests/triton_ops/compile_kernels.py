"""Compiles, with no GPU, the kernels that a real model's steps launch, and prints what each takes as a JSON line.

python -m tests.triton_ops.compile_kernels CAPABILITY[,...] MODEL PRECISION TOKENS...
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeforge.triton_ops.attention import cached_attention
from moeforge.triton_ops.experts import experts
from moeforge.triton_ops.launching import capability
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.projection import add_norm_project, project
from moeforge.triton_ops.rope import rope_and_cache
from moeforge.triton_ops.routing import top_k_route

# Hidden size, heads, key/value heads, head size, experts, top-k, expert width.
MODELS = {
    "olmoe": (2048, 16, 16, 128, 64, 8, 1024),
    "mixtral": (4096, 32, 8, 128, 8, 2, 14336),
    "qwen3": (2048, 32, 4, 128, 128, 8, 768),
    "odd": (80, 3, 1, 250, 5, 3, 48),
}
DECODED_ROWS = 64


@dataclass
class AbsentGpu:
    """All that Triton asks of a driver before it launches."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps each device's kernels apart

    def get_current_stream(self, device):
        return 0


def run_layer(model, precision, tokens):
    size, heads, kv_heads, head_size, count, top_k, width = MODELS[model]
    half = torch.float16 if precision == "fp16" else torch.bfloat16
    rows = tokens if tokens <= DECODED_ROWS else 1

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    terms = AddNorm(empty(tokens, size, dtype=half), empty(tokens, size), empty(size), 1.0, 1e-5)
    _, x, qkv = add_norm_project(terms, half, empty((heads + 2 * kv_heads) * head_size, size, dtype=half))
    cache, past = empty(rows, kv_heads, 4096, head_size, dtype=half), empty(rows, dtype=torch.int64)
    table, gains = empty(4096, head_size // 2), (empty(heads * head_size), empty(kv_heads * head_size))
    query = rope_and_cache(qkv, cache, cache, past, table, table, *gains, epsilon=1e-5, clip=8.0)
    project(cached_attention(query, cache, cache, past, 0.1, 4096), empty(size, heads * head_size, dtype=half))
    routing = top_k_route(add_norm_project(terms, half, empty(count, size))[2], top_k, renormalize=True)

    shapes = (2 * width, size), (size, width)
    if bits := {"int8": 8, "int4": 4}.get(precision):
        block = 16 if size % 32 else 32
        codes = [empty(count, outputs, inputs * bits // 8, dtype=torch.int8) for outputs, inputs in shapes]
        experts(x, *routing, *codes, [empty(count, outputs, inputs // block, dtype=half) for outputs, inputs in shapes])
    else:
        experts(x, *routing, *(empty(count, *shape, dtype=half) for shape in shapes))


def report(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    marks = ("griddepcontrol.wait", "wgmma", "mma.sync", "cp.async", "ld.global.v4", "atom.")
    found = {"name": kernel.name, "capability": kernel.metadata.target.arch, "shared": kernel.metadata.shared}
    found |= {"registers": registers, "stack": stack}
    print(json.dumps(found | {"instructions": [mark for mark in marks if mark in ptx]}), flush=True)


def main(capabilities, model, precision, *token_counts):
    run = triton.JITFunction.run  # which, as a warm-up, specialises and compiles as a launch does, and stops there
    triton.JITFunction.run = lambda *arguments, **options: report(run(*arguments, **options | {"warmup": True}))
    for number in map(int, capabilities.split(",")):
        triton.runtime.driver.set_active(AbsentGpu(number))
        capability.cache_clear()
        for tokens in token_counts:
            run_layer(model, precision, int(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
