"""How fast this machine's cores can read memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from moeforge.runtime.backend import Floats
from moeforge.runtime.cpu import tiles
from moeforge.runtime.cpu.primitives import integer
from moeforge.runtime.cpu.program import LANES

BYTES = 1 << 30  # far beyond any cache
LINE_BYTES = 4 * LANES


@numba.njit(nogil=True)
def _sum_squares(numbers: Floats) -> None:
    """From four places at once, which is faster than from one."""
    start = -(-integer(numbers.ctypes.data) // LINE_BYTES) * LINE_BYTES
    quarter = numbers.nbytes // 4 - 17 * LINE_BYTES  # not a power of two, which would make them share cache sets
    places = (start, start + quarter, start + 2 * quarter, start + 3 * quarter)
    total = tiles.zeros(places)
    for offset in range(0, quarter, LINE_BYTES):
        line = tiles.load(places, offset)
        total = tiles.add_product(total, line, line)
    tiles.store(places, 0, total)


def bytes_per_second(threads: int) -> float:
    """The best of a few passes."""
    parts = np.ones((threads, BYTES // (threads * 4 * LINE_BYTES) * 4 * LANES), np.float32)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(6):
            start = time.perf_counter()
            list(pool.map(_sum_squares, parts))
            seconds.append(time.perf_counter() - start)
    return parts.nbytes / min(seconds)
