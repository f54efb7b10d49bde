"""Says from its manifest alone whether a GPU bundle can run here, since TensorRT may crash on a foreign engine."""

import os
import platform
import shlex
from importlib import metadata
from importlib.util import find_spec

from rich.filesize import decimal

from moeforge.runtime.bundle import Bundle
from moeforge.runtime.errors import BundleError
from moeforge.runtime.gpu import Gpu, NoGpuError, require_gpu
from moeforge.runtime.manifest import LEAST_CAPABILITY

TRITON_CURE = "Install a build of torch for CUDA on Linux, which brings it, or `pip install 'triton>=3.6'`."


def installed(library: str) -> str:
    """The version of a library that engines are tied to. The platform counts as one."""
    if library == "platform":
        return f"{platform.system()}-{platform.machine()}"
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "none"


def has_triton() -> bool:
    """Not by `installed`: torch's nightly builds bring it under another name."""
    return find_spec("triton") is not None


def interprets_triton() -> bool:
    """Whether Triton runs its kernels on the CPU. It reads this setting, in these spellings, when it is imported."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "yes", "on", "y")


def own_gpu(bundle: Bundle) -> Gpu | None:
    """This machine's GPU, if it is of the kind that the bundle was built for. `gpu_for` may still refuse the bundle."""
    try:
        gpu = require_gpu()
    except NoGpuError:
        return None
    return gpu if _suits(bundle, gpu) else None


def gpu_for(bundle: Bundle) -> Gpu:
    """The GPU that will run the bundle. Raises BundleError, with the cure, if there is none."""
    recipe, plan = bundle.manifest.recipe, bundle.manifest.plan
    assert plan.gpu is not None
    for library, version in recipe.versions.items():
        if library != "moeforge" and installed(library) != version:
            raise BundleError(
                f"{bundle.folder} was built for {library} {version}, and this machine has {installed(library)}. "
                f"Build it again: {rebuild_command(bundle, recipe.target, recipe.precision)}"
            )
    try:
        gpu = require_gpu()
    except NoGpuError as error:
        raise BundleError(
            f"{bundle.folder} needs an NVIDIA GPU ({recipe.target}), and {error}. "
            f"Run it where there is one, or build for this CPU: {rebuild_command(bundle, 'cpu')}"
        ) from error

    if not _suits(bundle, gpu):
        precision = recipe.precision if gpu.capability >= LEAST_CAPABILITY["bf16"] else None
        raise BundleError(
            f"{bundle.folder} was built for sm{plan.gpu.capability}, and this {gpu.name} is sm{gpu.capability}. "
            f"Build for this GPU: {rebuild_command(bundle, 'auto', precision)}"
        )
    if (plan.backend == "triton" or recipe.experts == "plugin") and not has_triton():
        raise BundleError(f"{bundle.folder} runs on Triton, which is not installed. {TRITON_CURE}")
    expect_memory(bundle, gpu.memory_bytes, f"this {gpu.name} has")
    return gpu


def _suits(bundle: Bundle, gpu: Gpu) -> bool:
    plan = bundle.manifest.plan
    assert plan.gpu is not None
    is_portable = plan.backend in ("cuda", "triton")
    return gpu.capability == plan.gpu.capability or (gpu.capability > plan.gpu.capability and is_portable)


def expect_memory(bundle: Bundle, available: int, whose: str) -> None:
    assert bundle.manifest.plan.gpu is not None
    if (needed := bundle.manifest.plan.gpu.memory_bytes) > available:
        raise BundleError(
            f"{bundle.folder} needs {decimal(needed)} of GPU memory for one row, and {whose} {decimal(available)}. "
            "Close other programs that use the GPU, or build with a smaller --precision or --max-context."
        )


def rebuild_command(bundle: Bundle, target: str, precision: str | None = None) -> str:
    """In place if the target is the bundle's own."""
    recipe = bundle.manifest.recipe
    if target == "cpu" and recipe.precision == "int4":  # the CPU's default might not fit where this does
        precision = "int4"
    words = ["moeforge", "build", bundle.manifest.origin.model, "--target", target]
    words += ["--precision", precision] if precision else []
    words += ["--experts", "plugin"] if recipe.experts == "plugin" and target == recipe.target else []
    words += ["--max-context", str(recipe.max_context), "--max-batch", str(recipe.max_batch)]
    for option, file in _files_given(bundle).items():
        words += [option, file] if option != "--calibration-text" or precision == "int4" else []
    return shlex.join([*words, "--output", str(bundle.folder)] if target == recipe.target else words)


def _files_given(bundle: Bundle) -> dict[str, str]:
    """The files that the build was given, by option. Where the manifest has no path, the user must fill in FILE."""
    recipe, gate = bundle.manifest.recipe, bundle.manifest.gate
    needed = {"--calibration-text": recipe.calibration, "--budget": gate.get("budget", {}).get("set_by_user")}
    return {option: "FILE" for option, given in needed.items() if given} | dict(gate.get("files_given", {}))
