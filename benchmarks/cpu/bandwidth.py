"""How fast this machine's cores can read memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numpy.typing import NDArray

WORDS = 1 << 27  # a gibibyte, far beyond any cache


@numba.njit(nogil=True)
def _sum(words: NDArray[np.int64]) -> int:
    """From four places at once, which is faster than from one."""
    a, b, c, d = words.reshape(4, -1)
    total = 0
    for i in range(len(a)):
        total += a[i] + b[i] + c[i] + d[i]
    return total


def bytes_per_second(threads: int) -> float:
    """The best of a few passes."""
    parts = np.ones((threads, WORDS // (4 * threads) * 4), np.int64)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(6):
            start = time.perf_counter()
            list(pool.map(_sum, parts))
            seconds.append(time.perf_counter() - start)
    return parts.nbytes / min(seconds)
