"""Opens a Hugging Face checkpoint without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moeforge.export.config import Architecture, read_architecture
from moeforge.export.json_files import read_json
from moeforge.export.layout import CONFIG, weight_files
from moeforge.export.tensor_files import StoredTensor, open_tensor_files


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: Architecture
    tensors: Mapping[str, StoredTensor]


def open_checkpoint(folder: Path) -> Checkpoint:
    architecture = read_architecture(read_json(folder / CONFIG), folder / CONFIG)
    return Checkpoint(folder, architecture, open_tensor_files(weight_files(folder)))
