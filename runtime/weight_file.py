"""A bundle's weights: one file of raw tensors, and an index of where each lies."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeforge.runtime.device import Buffer

WEIGHTS = "weights.bin"
WEIGHT_INDEX = "weights.json"
AGAIN = ".again"  # ends the name of a second graph input for the same weight


@dataclass(frozen=True)
class RawWeight:
    dtype: str  # as ONNX names it: FLOAT, BFLOAT16, UINT8 and so on
    shape: tuple[int, ...]
    data: NDArray[np.uint8]  # mapped from the file


def map_weights(folder: Path) -> dict[str, RawWeight]:
    file = np.memmap(folder / WEIGHTS, np.uint8, mode="c")
    return {
        name: RawWeight(entry["dtype"], tuple(entry["shape"]), file[entry["offset"] :][: entry["length"]])
        for name, entry in json.loads((folder / WEIGHT_INDEX).read_bytes()).items()
    }


def place_weights(folder: Path, inputs: Iterable[str], place: Callable[[NDArray[np.uint8]], int]) -> dict[str, Buffer]:
    """A buffer for each of the graph `inputs` that is a weight. `place` is given each weight's bytes once."""
    stored_names = {name: name.removesuffix(AGAIN) for name in inputs}
    placed = {
        name: Buffer(place(weight.data), weight.dtype, weight.shape)
        for name, weight in map_weights(folder).items()
        if name in stored_names
    }
    return {name: placed[stored] for name, stored in stored_names.items() if stored in placed}
