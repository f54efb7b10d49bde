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

from moeforge.triton_ops.attention import attention
from moeforge.triton_ops.launching import capability
from moeforge.triton_ops.matrix import Matrix, dequantize
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.paged_cache import Batch, PagedCache
from moeforge.triton_ops.projection import add_norm_project
from moeforge.triton_ops.rope import Rope
from moeforge.triton_ops.sampling import Draws, choose_tokens
from moeforge.triton_ops.sparse_block import SparseBlock

# Hidden size, heads, key/value heads, head size, experts, top-k, expert width.
MODELS = {
    "olmoe": (2048, 16, 16, 128, 64, 8, 1024),
    "mixtral": (4096, 32, 8, 128, 8, 2, 14336),
    "qwen3": (2048, 32, 4, 128, 128, 8, 768),
    "odd": (80, 3, 1, 250, 5, 3, 48),
}
DECODED_ROWS, VOCABULARY = 64, 600_000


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

    def matrix(*shape, bits):
        if not bits:
            return Matrix.of_floats(empty(*shape, dtype=half))
        codes = empty(*shape[:-1], shape[-1] * bits // 8, dtype=torch.int8)
        return Matrix.of_codes(codes, empty(*shape[:-1], shape[-1] // (16 if size % 32 else 32), dtype=half), bits)

    bits = {"int8": 8, "int4": 4}.get(precision, 0)
    dense, integers = bits and 8, empty(tokens, dtype=torch.int32)
    head = matrix(VOCABULARY, size, bits=dense)
    terms = AddNorm(dequantize(head, torch.float32, integers), empty(tokens, size), empty(size), 1.0, 1e-5)
    _, _, qkv = add_norm_project(terms, half, matrix((heads + 2 * kv_heads) * head_size, size, bits=dense), None, half)

    pages, table = empty(rows * 32, kv_heads, 128, head_size, dtype=half), empty(4096, head_size // 2)
    rope = Rope(heads, table, table, empty(heads * head_size), empty(kv_heads * head_size), model == "qwen3", 1e-5, 8.0)
    batch = Batch(integers, integers, integers, empty(rows, 32, dtype=torch.int32), 32)
    attended = attention(qkv, rope, batch, PagedCache.of(pages, pages), 0.1, 4096, integers)

    output, router = matrix(size, heads * head_size, bits=dense), Matrix.of_floats(empty(count, size))
    experts = matrix(count, 2 * width, size, bits=bits), matrix(count, size, width, bits=bits)
    SparseBlock(output, None, 1.0, empty(size), 1e-5, router, top_k, True, *experts)(attended, terms.residual)

    last = terms._replace(update=empty(rows, size), residual=empty(rows, size))
    _, _, logits = add_norm_project(last, half, head, None, torch.float32)
    choose_tokens(logits, Draws(empty(rows), integers, empty(rows), empty(rows, dtype=torch.int64), integers), integers)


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

    def compile_only(*arguments, **options):
        assert max(options["grid"][1:], default=0) <= 65535, options["grid"]  # CUDA's limit on the later axes
        report(run(*arguments, **options | {"warmup": True}))

    triton.JITFunction.run = compile_only
    for number in map(int, capabilities.split(",")):
        triton.runtime.driver.set_active(AbsentGpu(number))
        capability.cache_clear()
        for tokens in token_counts:
            run_layer(model, precision, int(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
