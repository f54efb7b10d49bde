"""The step interface: all that generation, gates and benchmarks know of a backend.

Shape letters are those of export/decoder.py.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeforge.runtime.manifest import Dimensions

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Step:
    """New tokens for adjacent cache rows: a chunk of one row's prompt, or one token for each of several."""

    first_row: int
    input_ids: Integers  # [B, T]
    past_lengths: Integers  # [B]
    detailed: bool  # whether to return every position's logits and the evidence for a gate

    def inputs(self) -> dict[str, Integers]:
        tokens = self.input_ids.shape[1]
        wanted = np.arange(0 if self.detailed else tokens - 1, tokens, dtype=np.int64)
        return {"input_ids": self.input_ids, "past_lengths": self.past_lengths, "logit_positions": wanted}

    def output_shapes(self, size: Dimensions) -> dict[str, tuple[int, ...]]:
        """The graph outputs that the caller wants, all float32."""
        rows, tokens = self.input_ids.shape
        if not self.detailed:
            return {"logits": (rows, 1, size.vocabulary)}
        shapes: dict[str, tuple[int, ...]] = {
            "logits": (rows, tokens, size.vocabulary),
            "probes": (rows, tokens, 2 * size.layers * size.probes),
        }
        if size.sparse_layers:
            shapes["router_logits"] = (rows * tokens, size.sparse_layers * size.experts)
        return shapes


class Backend(Protocol):
    """Owns the weights and a KV cache that starts zeroed and is updated in place."""

    rows: int

    def run(self, step: Step) -> dict[str, Floats]:
        """Returns new arrays of `step.output_shapes`."""

    def move_row(self, source: int, destination: int, length: int) -> None:
        """Copies the first `length` positions of one cache row to another."""

    def clear_row(self, row: int, length: int) -> None:
        """Zeroes the first `length` positions: a mask does not keep a stale NaN from the row's next user."""


def cache_names(layers: int) -> list[str]:
    """The graph's cache inputs. Each has an output of the same name with `updated_` before it."""
    return [f"{kind}_cache.{layer}" for layer in range(layers) for kind in ("key", "value")]
