"""Every kernel compiles for each generation of GPU, and fits it. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest

from tests.triton_ops.compile_kernels import MODELS

SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}  # the most that one program may have
KERNELS = {"_dequantize", "_project", "_decode_attention", "_project_and_score", "_gate_up", "_down", "_choose_tokens"}
KERNELS |= {"_add_norm", "_rope_and_cache", "_prefill_attention", "_route", "_sort", "_multiply", "_combine"}


def compiled(capabilities, *arguments):
    """In another process, since this one's Triton may be the interpreter."""
    command = [sys.executable, "-m", "tests.triton_ops.compile_kernels", ",".join(map(str, capabilities)), *arguments]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = list(map(json.loads, output.splitlines()))
    for capability in capabilities:
        assert {kernel["name"] for kernel in kernels if kernel["capability"] == capability} >= KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * SHARED_KIB[kernel["capability"]], kernel
        assert "atom." not in kernel["instructions"] or kernel["name"] == "_decode_attention", kernel  # a counter
        assert ("griddepcontrol.wait" in kernel["instructions"]) == (kernel["capability"] >= 90), kernel
    return kernels


def test_olmoes_kernels_fit_each_gpu_spill_nothing_and_use_its_fast_instructions():
    for kernel in compiled(SHARED_KIB, "olmoe", "bf16", "1", "4096"):
        assert kernel["stack"] == 0, kernel
        if kernel["name"] == "_multiply":
            assert {"cp.async", "wgmma" if kernel["capability"] == 90 else "mma.sync"} <= set(kernel["instructions"])
        if kernel["name"] in ("_project", "_gate_up", "_down"):
            assert "ld.global.v4" in kernel["instructions"], kernel


def test_kernels_compile_for_grouped_queries_and_odd_sizes():
    """The interpreter does not check types as the compiler does."""
    compiled([90], "odd", "int4", "1", "100")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "precision", "capabilities"),
    [
        *(("olmoe", precision, SHARED_KIB) for precision in ("bf16", "int8", "int4")),
        ("odd", "fp16", [89, 90]),  # the GPU with the least room, and the one that is given the largest tiles
        ("mixtral", "int4", [89]),
        ("qwen3", "fp16", [89]),
    ],
)
def test_every_tiling_fits(model, precision, capabilities):
    _, _, _, _, count, top_k, _ = MODELS[model]
    compiled(capabilities, model, precision, *map(str, (1, 8, 30 * count // top_k, 4096)))
