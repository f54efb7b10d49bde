"""What a builder is given besides the traced graph."""

from dataclasses import dataclass
from pathlib import Path

from moeforge.engines.targets import Target
from moeforge.runtime.manifest import Dimensions
from moeforge.runtime.progress import Progress


@dataclass(frozen=True)
class Job:
    folder: Path  # where the bundle's files go
    target: Target
    precision: str
    dimensions: Dimensions
    max_batch: int
    progress: Progress
    experts: str = "standard"  # or "plugin"

    @property
    def half(self) -> str:
        return self.target.half(self.precision)
