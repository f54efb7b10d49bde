"""The targets and precisions that can be built. Imports nothing heavy."""

from dataclasses import dataclass

from moeforge.engines.errors import BuildError

EXPERT_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    precisions: tuple[str, ...]  # the default first
    capability: tuple[int, int] | None = None
    libraries: tuple[str, ...] = ()  # whose version the built files depend on

    def precision(self, wanted: str | None) -> str:
        if wanted is not None and wanted not in self.precisions:
            raise BuildError(
                f'Target {self.name} has no precision "{wanted}". Choose from: {", ".join(self.precisions)}.'
            )
        return wanted or self.precisions[0]


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "cpu", ("int8", "int4", "fp32")),
        Target("sm89", "tensorrt-rtx", ("bf16", "fp16"), (8, 9), ("tensorrt-rtx",)),
    )
}


def find_target(name: str) -> Target:
    if name == "auto":
        return TARGETS["cpu"]
    if name not in TARGETS:
        raise BuildError(f'There is no target "{name}". Choose from: auto, {", ".join(TARGETS)}.')
    return TARGETS[name]
