"""Which files make up a Hugging Face checkpoint."""

from collections.abc import Collection
from pathlib import Path

from moeforge.export.errors import CheckpointError
from moeforge.export.json_files import shard_names

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

# A single file of weights, or the index of several; in the order that transformers prefers them.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    *VOCABULARY_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def weight_entry(names: Collection[str]) -> str | None:
    return next((name for name in WEIGHT_ENTRIES if name in names), None)


def weight_files(folder: Path) -> list[Path]:
    """Found through the index, never by pattern: a folder may hold the same weights in several formats."""
    entry = weight_entry({file.name for file in folder.iterdir()})
    if entry is None:
        raise CheckpointError(f"{folder} holds no weights (looked for {', '.join(WEIGHT_ENTRIES)}).")
    names = shard_names(folder / entry) if entry.endswith(".json") else [entry]
    return [folder / name for name in names]
