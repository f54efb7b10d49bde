"""Writes the files of a Hugging Face checkpoint, holding one shard in memory at a time."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.weights import Weight

SHARD_BYTES = 2**30


def write_text(file: Path, text: str) -> None:
    with _writing(file):
        file.write_text(text, encoding="utf-8")


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    write_text(file, json.dumps(content, indent=2, sort_keys=True) + "\n")


def write_weights(
    weights: Sequence[Weight], folder: Path, safe_serialization: bool, progress: Callable[[int, int], None]
) -> None:
    stem, suffix = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    shards = _pack(weights)
    done, total = 0, sum(weight.nbytes for weight in weights)
    weight_map: dict[str, str] = {}
    progress(done, total)
    for number, shard in enumerate(shards, start=1):
        file = folder / f"{stem}-{number:05d}-of-{len(shards):05d}.{suffix}"
        _write_shard(shard, file)
        weight_map |= {weight.name: file.name for weight in shard}
        done += sum(weight.nbytes for weight in shard)
        progress(done, total)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(folder / f"{stem}.{suffix}.index.json", index)


def _pack(weights: Sequence[Weight]) -> list[list[Weight]]:
    shards: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if weight.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(weight)
        room -= weight.nbytes
    return shards


def _write_shard(shard: Sequence[Weight], file: Path) -> None:
    tensors = {weight.name: weight.read() for weight in shard}
    with _writing(file):
        if file.suffix == ".safetensors":
            # safetensors makes files that only their owner can read, whatever the umask.
            file.touch()
            mode = file.stat().st_mode
            save_file(tensors, file, metadata={"format": "pt"})
            file.chmod(mode)
        else:
            torch.save(tensors, file)


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:  # torch.save reports a full disk as the last
        raise CheckpointError(
            f"{file} could not be written ({error}). Free some disk space, or choose another output folder."
        ) from error
