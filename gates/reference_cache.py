"""Keeps the untouched model's final residual stream between gates."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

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
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = self.folder / f"{uuid.uuid4()}.partial"
            partial.write_bytes(save({"residual": residual.cpu().contiguous()}))
            partial.replace(self._file(passages))
            for old in sorted(self.folder.iterdir(), key=lambda file: file.stat().st_mtime)[:-ENTRIES_KEPT]:
                old.unlink()
        except OSError:
            return

    def _file(self, passages: Sequence[Sequence[int]]) -> Path:
        key = json.dumps([self.weights_hash, version("transformers"), passages])
        return self.folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors"
