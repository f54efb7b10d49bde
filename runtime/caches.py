"""The folder for what is worth keeping between runs, and can always be made again."""

import contextlib
import os
import uuid
from pathlib import Path


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MOEFORGE_CACHE") or Path(home, "moeforge"))


def keep(file: Path, content: bytes) -> None:
    """Writes a cache file whole or not at all. A server with a read-only home just does without."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}")
        draft.write_bytes(content)
        draft.replace(file)
