"""What the kernels are handed: a program with addresses in place of names, and a step's tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.void]
Record = Any  # an element of a structured array; compiled code reads its fields as attributes

# A weight has a stride of 0, so that every token sees the same row. A cache's stride leads to its next row.
OPERAND = np.dtype([(name, np.int64) for name in ("address", "stride", "width", "fan")])
OPERANDS = ("out", "a", "b", "c", "d")
INSTRUCTION = np.dtype(
    [
        ("op", np.int64),
        *((name, OPERAND) for name in OPERANDS),
        *((name, np.int64) for name in ("bits", "block", "experts", "renormalize", "head_size", "window")),
        *((name, np.float32) for name in ("epsilon", "limit", "scale")),
    ],
    align=True,
)

# Instructions that need no thread to wait for another. `picked` ones run on the wanted tokens only.
STAGE = np.dtype([(name, np.int64) for name in ("first", "end", "picked")])

TOKEN = np.dtype([(name, np.int64) for name in ("id", "row", "position")])
