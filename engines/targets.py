"""The targets and precisions that can be built. Imports nothing heavy."""

import re
from dataclasses import dataclass

from moeforge.engines.errors import BuildError
from moeforge.runtime.compatibility import TRITON_CURE, has_triton, installed, interprets_triton
from moeforge.runtime.gpu import Gpu, find_gpu
from moeforge.runtime.manifest import HALF_TYPES, LEAST_CAPABILITY, LEAST_TRITON_CAPABILITY

EXPERT_BITS = {"int8": 8, "int4": 4}
GPU_PRECISIONS = ("bf16", "fp16", "int8", "int4")
LEAST_MAINLINE = (10, 15)  # the first to update a KV cache in place


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # cpu, cuda, triton, or the library that compiles the engines: tensorrt-rtx or tensorrt
    precisions: tuple[str, ...]  # the default first
    capability: int | None = None  # of TensorRT targets: 89 for 8.9
    gpus: str = ""  # a pattern for the names that stand for it

    @property
    def libraries(self) -> tuple[str, ...]:
        """What the built files are tied to."""
        return (self.backend, "platform") if self.capability else ()

    def precision(self, wanted: str | None) -> str:
        if wanted is not None and wanted not in self.precisions:
            raise BuildError(
                f'Target {self.name} has no precision "{wanted}". Choose from: {", ".join(self.precisions)}.'
            )
        return wanted or self.precisions[0]

    def half(self, precision: str) -> str:
        """The 16-bit type that a GPU computes in at this precision."""
        return precision if precision in HALF_TYPES else self.precisions[0]


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "cpu", ("int8", "int4", "fp32")),
        Target("sm75", "tensorrt-rtx", ("fp16", "int8"), 75, r"rtx20[678]0|t4"),  # Turing has neither bf16 nor int4
        Target("sm80", "tensorrt-rtx", GPU_PRECISIONS, 80, r"a100|a30"),
        Target("sm86", "tensorrt-rtx", GPU_PRECISIONS, 86, r"rtx30[5-9]0|a10g?|a40|(rtx)?a[2456]000"),
        Target("sm89", "tensorrt-rtx", GPU_PRECISIONS, 89, r"rtx40[5-9]0|l4|l40s?|rtx[2456]000ada"),
        Target("sm120", "tensorrt-rtx", GPU_PRECISIONS, 120, r"rtx50[5-9]0|rtxpro[2456]000"),
        Target("sm121", "tensorrt-rtx", GPU_PRECISIONS, 121, r"(dgx)?spark|gb10"),
        Target("sm87", "tensorrt", GPU_PRECISIONS, 87, r"orin"),
        Target("sm90", "tensorrt", GPU_PRECISIONS, 90, r"h100|g?h200"),
        Target("sm100", "tensorrt", GPU_PRECISIONS, 100, r"b100|g?b200"),
        Target("sm110", "tensorrt", GPU_PRECISIONS, 110, r"thor"),
        Target("cuda", "cuda", GPU_PRECISIONS),
        Target("triton", "triton", GPU_PRECISIONS),
    )
}


def find_targets(names: str, experts: str = "standard") -> list[Target]:
    """The targets in a list with commas, each once. Refuses any that cannot be built on this machine."""
    targets = list(dict.fromkeys(map(find_target, names.split(","))))
    for target in targets:
        _expect_experts(target, experts)
        _expect_buildable(target)
    return targets


def find_target(name: str) -> Target:
    """By its own name or a GPU's, however that is spaced: `sm_89`, `RTX 4070 Ti`."""
    plain = re.sub(r"[\s_-]", "", name.lower())
    if plain == "auto":
        return _for_this_machine()
    for target in TARGETS.values():
        if plain == target.name or (target.gpus and re.fullmatch(rf"({target.gpus})(ti)?(super)?", plain)):
            return target
    raise BuildError(f'There is no target "{name}". Choose from: auto, {", ".join(TARGETS)}, or a GPU such as rtx4090.')


def extras() -> str:
    """The extra of pyproject.toml that this machine's GPU needs, for the Makefile."""
    backend = _for_this_machine().backend
    return "" if backend == "cpu" else backend


def _for_this_machine() -> Target:
    gpu = find_gpu()
    if gpu is None or gpu.capability < LEAST_CAPABILITY["fp16"]:  # CUDA 13 has no support for older ones
        return TARGETS["cpu"]
    return TARGETS.get(f"sm{gpu.capability}", TARGETS["cuda"])


def _expect_experts(target: Target, experts: str) -> None:
    if experts not in ("standard", "plugin"):
        raise BuildError(f'--experts must be standard or plugin, not "{experts}".')
    if experts == "plugin" and target.backend != "tensorrt":
        mainline = ", ".join(name for name, other in TARGETS.items() if other.backend == "tensorrt")
        raise BuildError(
            f"--experts plugin needs mainline TensorRT ({mainline}), and target {target.name} does not use it. "
            "Leave the option out, or use `--target triton`, which runs the same kernels."
        )
    if experts == "plugin" and not has_triton():
        raise BuildError(f"--experts plugin needs Triton. {TRITON_CURE}")


def _expect_buildable(target: Target) -> None:
    if target.backend == "triton":
        if not has_triton():
            raise BuildError(f"Target triton needs Triton. {TRITON_CURE}")
        gpu = find_gpu()
        if not interprets_triton() and (gpu is None or gpu.capability < LEAST_TRITON_CAPABILITY):
            raise BuildError(
                f"Target triton is gated on a GPU of sm{LEAST_TRITON_CAPABILITY} or later, and this machine has "
                f"{_described(gpu)}. Build it on such a GPU, or use `--target auto`. "
                "For a small model, TRITON_INTERPRET=1 runs the kernels on the CPU instead, slowly."
            )
    if target.backend == "tensorrt":
        gpu = find_gpu()
        if gpu is None or gpu.capability != target.capability:
            raise BuildError(
                f"Target {target.name} can only be built on its own GPU, and this machine has "
                f"{_described(gpu)}. Build it there, or here use "
                "`--target cuda`, which builds anywhere and runs on that GPU, or a target such as sm89."
            )
        if tuple(map(int, re.findall(r"\d+", installed("tensorrt")))) < LEAST_MAINLINE:
            raise BuildError(
                f"Target {target.name} needs TensorRT 10.15 or later, and this machine has {installed('tensorrt')}. "
                "Install it with `pip install 'tensorrt>=10.15'`, or use `--target cuda`."
            )
    if target.backend == "tensorrt-rtx" and installed(target.backend) == "none":
        raise BuildError(
            f"Target {target.name} needs TensorRT-RTX. Install it with `pip install tensorrt-rtx` "
            "(Linux and Windows only), or use `--target cpu`."
        )


def _described(gpu: Gpu | None) -> str:
    return f"an {gpu.name} (sm{gpu.capability})" if gpu else "none"
