"""Makes an output folder appear whole or not at all, and never over files that are not ours."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from moeforge.pipeline.errors import PipelineError

# Says what moeforge wrote in a folder. Only an output of the same kind may replace it, and only those files.
RECEIPT = ".moeforge"
# Left behind by file managers, and never anyone's work.
LITTER = {".DS_Store", "Thumbs.db"}


@dataclass(frozen=True)
class Workspace:
    """Hidden folders beside the output, so that publishing is a rename within one file system."""

    output: Path
    kind: str
    root: Path

    @property
    def staging(self) -> Path:
        return self.root / "staging"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def previous(self) -> Path:
        return self.root / "previous"

    def publish(self, destination: Path | None = None) -> None:
        destination = destination or self.output
        names = sorted(file.name for file in self.staging.iterdir())
        (self.staging / RECEIPT).write_text(json.dumps({self.kind: names}), "utf-8")
        for name in (*names, RECEIPT):
            with (self.staging / name).open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could publish empty files
        _expect_replaceable(destination, self.kind)
        if destination.exists():
            destination.rename(self.previous if destination == self.output else self.root / "discarded")
        self.staging.rename(destination)

    def clear(self) -> None:
        """Also puts back an output that a killed run had moved aside."""
        if self.previous.exists() and not self.output.exists():
            self.previous.rename(self.output)
        if self.root.exists():
            shutil.rmtree(self.root)


@contextlib.contextmanager
def workspace_for(output: Path, kind: str = "bundle") -> Iterator[Workspace]:
    """Waits for any other run that writes the same output."""
    output = output.resolve()
    _expect_replaceable(output, kind)
    if output == Path.cwd() or os.path.ismount(output):
        raise PipelineError(
            f"{output} is the current folder or a mount point, so it cannot be replaced. Name a new folder inside it."
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(output, kind, output.with_name(f".{output.name}.moeforge-work"))
    lock = output.with_name(f".{output.name}.moeforge-lock")
    with FileLock(lock):
        try:
            workspace.clear()
            workspace.staging.mkdir(parents=True)
            workspace.scratch.mkdir()
            yield workspace
        finally:
            workspace.clear()
            with contextlib.suppress(OSError):  # Windows does not remove an open file
                lock.unlink()  # while it is held: a waiting run sees that, and takes a new one


def _expect_replaceable(folder: Path, kind: str) -> None:
    if strangers := foreign_files(folder, kind):
        raise PipelineError(
            f"{folder} holds {strangers[0]}, which is no part of an earlier {kind}, so it is left alone. "
            "Name a new or empty folder."
        )


def foreign_files(folder: Path, kind: str = "bundle") -> list[str]:
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise PipelineError(f"{folder} is a file. Name a new or empty folder.")
    try:
        ours = set(json.loads((folder / RECEIPT).read_bytes())[kind])
    except (OSError, ValueError, TypeError, KeyError):
        ours = set()
    return sorted({file.name for file in folder.iterdir()} - ours - {RECEIPT, *LITTER})
