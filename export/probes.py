"""The directions on which the graph projects its residual stream, so that a gate can look inside."""

import hashlib

import numpy as np
from numpy.typing import NDArray

PROBES = 8


def probe_directions(hidden: int) -> NDArray[np.float32]:
    """[hidden, PROBES] of +-1. Drawn from a hash, which no release of a library can change."""
    noise = np.frombuffer(hashlib.shake_128(b"moeforge").digest(hidden * PROBES), np.uint8)
    return np.where(noise & 1, 1, -1).astype(np.float32).reshape(hidden, PROBES)
