"""Resolves MODEL: an alias, a Hub id or a folder."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from moeforge.export import layout
from moeforge.export.json_files import shard_names
from moeforge.export.mistral.layout import native_files, native_tokenizers
from moeforge.pipeline import hub
from moeforge.pipeline.errors import PipelineError
from moeforge.runtime.bundle import hash_file
from moeforge.runtime.progress import Progress

ALIASES = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "mixtral": "mistralai/Mixtral-8x7B-Instruct-v0.1",
    "olmoe": "allenai/OLMoE-1B-7B-0924",
    "olmoe-instruct": "allenai/OLMoE-1B-7B-0125-Instruct",
    "qwen3-moe": "Qwen/Qwen3-30B-A3B",
}


@dataclass(frozen=True)
class Source:
    """A model's files, found but perhaps not yet downloaded."""

    model: str  # a Hub id or an absolute path
    revision: str  # changes whenever a file does
    sizes: Mapping[str, int]  # of its top-level files, by name
    folder: Path | None  # where all of them are, unless they must be asked of the Hub

    @property
    def name(self) -> str:
        return next((alias for alias, model in ALIASES.items() if model == self.model), Path(self.model).name)

    @property
    def is_native(self) -> bool:
        """A release that holds both formats is read in Hugging Face's, which needs no conversion."""
        has_native = any(name.startswith(("consolidated", "params.json")) for name in self.sizes)
        return has_native and not (layout.CONFIG in self.sizes and layout.weight_entry(self.sizes))

    def fetch(self, names: Iterable[str]) -> Path:
        """A folder that holds at least those of these files that exist."""
        return self.folder or hub.download(self.model, self.revision, [name for name in names if name in self.sizes])

    def needed_files(self) -> list[str]:
        if self.is_native:
            return native_files(self.sizes)
        names = [name for name in layout.SMALL_FILES if name in self.sizes]
        names += [name for name in native_tokenizers(self.sizes) if name not in names]
        if entry := layout.weight_entry(self.sizes):
            names += [entry, *(shard_names(self.fetch([entry]) / entry) if entry.endswith(".json") else ())]
        return names


def find_source(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """An alias comes before a folder of that name, which `./NAME` selects. `revision` pins a Hub commit."""
    if isinstance(model, str) and model in ALIASES:
        return _hub_source(ALIASES[model], revision)
    if not os.fspath(model):
        raise PipelineError(f"No model was named. Give an alias ({', '.join(ALIASES)}), a Hub id or a folder.")
    path = Path(model).expanduser()
    if path.is_dir():
        return _folder_source(path.resolve())
    if path.exists():
        raise PipelineError(f"{path} is a file. Name the folder that holds the checkpoint.")
    if isinstance(model, str) and hub.is_model_id(model):
        return _hub_source(model, revision)
    close = difflib.get_close_matches(str(model).lower(), ALIASES, n=1)
    cure = f'Did you mean "{close[0]}"?' if close else "Check the spelling."
    raise PipelineError(f'"{model}" is not a folder, a Hub id (owner/name) or an alias ({", ".join(ALIASES)}). {cure}')


def weights_hash(source: Source, progress: Progress) -> str:
    """Of every file that a build reads: weights, config and tokenizer."""
    names = sorted(name for name in source.needed_files() if name in source.sizes)
    folder = source.fetch(names)
    advance = progress("Hashing the source")
    digest = xxhash.xxh3_128()
    for done, name in enumerate(names, start=1):
        digest.update(f"{name} {hash_file(folder / name)}\n".encode())
        advance(done, len(names))
    return digest.hexdigest()


def _hub_source(model: str, revision: str | None) -> Source:
    try:
        listing = hub.look_up(model, revision)
    except hub.UnreachableError:
        for folder in hub.earlier_downloads(model, revision):
            source = replace(_folder_source(folder), model=model, revision=folder.name)
            has_weights = source.is_native or layout.weight_entry(source.sizes)
            if has_weights and source.sizes.keys() >= set(source.needed_files()):
                return source
        raise
    return Source(model, listing.commit, listing.sizes, None)


def _folder_source(folder: Path) -> Source:
    files = {file.name: file.stat() for file in sorted(folder.iterdir()) if file.is_file()}
    # The time of the last change catches an edit that restored the time of modification.
    stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files.items()]
    revision = xxhash.xxh3_64_hexdigest(json.dumps(stamps).encode())
    return Source(str(folder), revision, {name: stat.st_size for name, stat in files.items()}, folder)
