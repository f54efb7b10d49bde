"""Which files make up a Hugging Face checkpoint."""

from collections.abc import Collection
from pathlib import Path

from moeforge.export.errors import CheckpointError
from moeforge.export.json_files import shard_names

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_IN_JSON = "chat_template.json"

# A single file of weights, or the index of several; in the order that transformers prefers them.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_JSON, SENTENCE_PIECE, BARE_VOCABULARY = "tokenizer.json", "tokenizer.model", "vocab.json"
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_JSON,
    SENTENCE_PIECE,
    BARE_VOCABULARY,
    "added_tokens.json",
    "chat_template.jinja",
    TEMPLATE_IN_JSON,
    "merges.txt",
    "special_tokens_map.json",
    TOKENIZER_CONFIG,
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "lora.safetensors")


def refuse_adapter(names: Collection[str], origin: str | Path) -> None:
    """Beside whole weights, an adapter would be dropped without a word. `names` are those of the folder's files."""
    if found := [name for name in ADAPTER_FILES if name in names]:
        raise CheckpointError(
            f"{origin} holds a LoRA adapter ({', '.join(found)}), which is not supported. Merge it into its base "
            "model, and name the merged folder. If the weights here are merged already, remove the adapter's files."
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
