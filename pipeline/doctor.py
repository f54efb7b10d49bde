"""`doctor`: what this machine has, which targets it can use, and the cure for each thing missing."""

import platform
from collections import defaultdict

from rich.filesize import decimal

from moeforge.engines.errors import BuildError
from moeforge.engines.targets import TARGETS, Target, find_target, find_targets
from moeforge.runtime.compatibility import installed
from moeforge.runtime.gpu import Gpu, NoGpuError, find_gpu, require_gpu
from moeforge.runtime.host import default_threads, free_memory

Row = tuple[str, str]

USABLE = "builds and runs here"
CURE = "In a clone of moeforge, run `pip install {}`."
# What each is needed for, and what to give pip.
LIBRARIES = {
    "torch": ("building and gating", "."),
    "transformers": ("building and gating", "."),
    "numba": ("int8 and int4 on the CPU", "."),
    "onnxruntime": ("fp32 on the CPU, and the cuda target", "."),
    "fastapi": ("serving", "."),
    "tensorrt-rtx": ("RTX and A100 targets", "'.[tensorrt-rtx]'"),
    "tensorrt": ("Orin, H100, B200 and Thor targets", "'.[tensorrt]'"),
    "triton": ("the triton target and --experts plugin", "'.[triton]'"),
    "ray": ("serving from several machines", "'.[ray]'"),
    "lm-eval": ("task scores", "'.[lm-eval]'"),
}


def examine() -> list[list[Row]]:
    """Three tables: the machine, the libraries and the targets."""
    try:
        gpu = require_gpu()
        about_gpu = [
            ("GPU", f"{gpu.name} (sm{gpu.capability}), {decimal(gpu.memory_bytes)}"),
            ("Driver", f"up to CUDA {gpu.cuda // 1000}.{gpu.cuda % 1000 // 10}"),
        ]
    except NoGpuError as error:
        gpu = None
        about_gpu = [("GPU", f"none: {error}"), ("Driver", "To run on an NVIDIA GPU, install driver 580 or later.")]
    machine = [
        ("moeforge", f"{installed('moeforge')} on Python {platform.python_version()}, {installed('platform')}"),
        ("CPU", f"cores: {default_threads()}; free memory: {decimal(free_memory())}"),
        *about_gpu,
    ]

    by_verdict = defaultdict(list)
    for target in TARGETS.values():
        by_verdict[_verdict(target, gpu)].append(target.name)
    targets = [(", ".join(names), verdict) for verdict, names in by_verdict.items()]
    return [machine, list(map(_library, LIBRARIES)), [*targets, ("auto", f"picks {find_target('auto').name}")]]


def usable_targets() -> list[str]:
    gpu = find_gpu()
    return [name for name, target in TARGETS.items() if _verdict(target, gpu) == USABLE]


def _library(name: str) -> Row:
    if name == "onnxruntime" and installed("onnxruntime-gpu") != "none":
        if installed(name) != "none":
            return name, "clashes with onnxruntime-gpu. Uninstall both, then install onnxruntime-gpu again."
        return "onnxruntime-gpu", installed("onnxruntime-gpu")
    if installed(name) != "none":
        return name, installed(name)
    purpose, requirement = LIBRARIES[name]
    return name, f"missing; only for {purpose}. {CURE.format(requirement)}"


def _verdict(target: Target, gpu: Gpu | None) -> str:
    fits = target.backend == "cpu" or (gpu is not None and target.capability in (None, gpu.capability))
    if installed("torch") == "none":
        return "runs bundles that were built elsewhere" if fits else "needs its GPU"
    if target.backend == "tensorrt" and not fits:
        return "builds and runs only on that GPU"
    try:
        find_targets(target.name)
    except BuildError as error:
        return str(error)
    return USABLE if fits else "builds here, to run on another machine's GPU"
