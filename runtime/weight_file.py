"""A bundle's weights: one file of raw tensors, and an index of where each lies."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WEIGHTS = "weights.bin"
WEIGHT_INDEX = "weights.json"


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
