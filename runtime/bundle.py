"""A bundle: a movable folder of files that its manifest vouches for."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import xxhash

from moeforge.runtime.errors import BundleError
from moeforge.runtime.manifest import Manifest, read_manifest


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.manifest.files)

    def read(self, name: str) -> bytes:
        """A file's content, checked as it is read: the file may have changed since the bundle was opened."""
        content = (self.folder / name).read_bytes()
        if xxhash.xxh3_128_hexdigest(content) != self.manifest.files[name]:
            raise _changed(self.folder / name)
        return content


def open_bundle(folder: Path) -> Bundle:
    """Checks every file, so that what runs is what passed the gate."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        file = folder / name
        if Path(name).name != name or not file.is_file():
            raise BundleError(f"{file} is missing. Copy or build the bundle again.")
        if hash_file(file) != expected:
            raise _changed(file)
    return Bundle(folder, manifest)


def _changed(file: Path) -> BundleError:
    return BundleError(f"{file} has changed since it passed the gate. Copy or build the bundle again.")


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
