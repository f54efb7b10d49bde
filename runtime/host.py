"""This machine's cores and memory, as the CPU backends use them."""

import math
import mmap
import os
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

CACHE_SHARE_OF_FREE_MEMORY = 0.8


def default_threads() -> int:
    """One for each physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def rows_that_fit(max_rows: int, row_bytes: int) -> int:
    return max(1, min(max_rows, int(CACHE_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available / row_bytes)))


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Takes memory only where it is written. np.zeros asks for huge pages, and one token would claim a whole row."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype).reshape(shape)
