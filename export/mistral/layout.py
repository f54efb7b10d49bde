"""Which files make up a Mistral-native checkpoint."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from moeforge.export.errors import CheckpointError
from moeforge.export.json_files import shard_names

INDEX = "consolidated.safetensors.index.json"

# Each tuple lists alternatives, best first: a release may hold the same thing in several forms.
PARAMS = (r"params\.json", r"config\.json")
WEIGHTS = (
    r"consolidated\.safetensors",
    rf"{re.escape(INDEX)}|consolidated-\d+-of-\d+\.safetensors",
    r"consolidated\.\d\d\.pth",
    r"consolidated\.\d\d\.pt",
)
TOKENIZERS = (r"tekken\.json", r"tekken.+\.json", r".*tokenizer.*\.model\.v\d+(m\d+)?", r"tokenizer\.model")


def is_native(folder: Path) -> bool:
    return (folder / "params.json").is_file() or bool(_best(WEIGHTS, _names(folder)))


def native_files(names: Iterable[str]) -> list[str]:
    """Of the top-level file names of a folder or repository, those that conversion reads."""
    present = set(names)
    return [name for kind in (PARAMS, WEIGHTS, TOKENIZERS) for name in _best(kind, present)]


def native_tokenizers(names: Collection[str]) -> list[str]:
    """Of these file names, those of the best kind of Mistral tokenizer. A release has one."""
    return _best(TOKENIZERS, names)


def params_file(folder: Path) -> Path:
    names = _best(PARAMS, _names(folder))
    if not names:
        raise CheckpointError(
            f"{folder} holds no params.json or config.json. Name the folder of a Mistral-native checkpoint."
        )
    return folder / names[0]


def weight_files(folder: Path) -> list[Path]:
    """The files that should exist, so that a lost shard is reported by its name."""
    names = _best(WEIGHTS, _names(folder))
    if not names:
        raise CheckpointError(
            f"{folder} holds no Mistral-native weights (consolidated.safetensors, its shards, "
            "consolidated.00.pth or consolidated.00.pt). Download them, or name the folder that has them."
        )
    first = folder / names[0]
    if first.name == "consolidated.safetensors":
        return [first]
    if is_pickle(first):
        return [numbered_pickle(first, number) for number in range(len(names))]
    return [folder / name for name in shard_names(folder / INDEX)]


def tokenizer_file(folder: Path) -> Path | None:
    names = native_tokenizers(_names(folder))
    if len(names) > 1:
        raise CheckpointError(f"{folder} holds several tokenizers ({', '.join(names)}). Keep only the model's.")
    return folder / names[0] if names else None


def is_pickle(file: Path) -> bool:
    return file.suffix in (".pt", ".pth")


def numbered_pickle(sibling: Path, number: int) -> Path:
    return sibling.with_name(f"consolidated.{number:02d}{sibling.suffix}")


def _names(folder: Path) -> list[str]:
    return [file.name for file in folder.glob("*")]


def _best(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    matches = (sorted(name for name in names if re.fullmatch(pattern, name)) for pattern in patterns)
    return next(filter(None, matches), [])
