"""Keeps the untouched model's final residual stream between gates."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from moeforge.runtime.caches import keep

ENTRIES_KEPT = 64


@dataclass(frozen=True)
class ReferenceCache:
    """Only ever saves time: an entry that cannot be read or written is computed again."""

    folder: Path
    weights_hash: str  # covers the config too

    def load(self, passages: Sequence[Sequence[int]]) -> Tensor | None:
        try:
            return load(self._file(passages).read_bytes())["residual"]
        except (OSError, SafetensorError):
            return None

    def save(self, passages: Sequence[Sequence[int]], residual: Tensor) -> None:
        keep(self._file(passages), save({"residual": residual.cpu().contiguous()}))
        with contextlib.suppress(OSError):
            for old in sorted(self.folder.iterdir(), key=lambda file: file.stat().st_mtime)[:-ENTRIES_KEPT]:
                old.unlink()

    def _file(self, passages: Sequence[Sequence[int]]) -> Path:
        key = json.dumps([self.weights_hash, version("transformers"), passages])
        return self.folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors"
