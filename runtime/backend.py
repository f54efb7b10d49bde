"""The step interface: all that generation, gates and benchmarks know of a backend.

Shape letters are those of export/decoder.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moeforge.runtime.manifest import Dimensions

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class Draw(NamedTuple):
    """How a backend is to choose a row's next token: temperature, then top-k, then top-p."""

    inverse_temperature: float  # 0 takes the likeliest token
    top_k: int | None
    top_p: float
    seed: int  # of 63 bits. With the token's position, it decides the draw


@dataclass(frozen=True)
class Step:
    """New tokens for adjacent cache rows: a chunk of one row's prompt, or one token for each of several."""

    first_row: int
    input_ids: Integers  # [B, T]
    past_lengths: Integers  # [B]
    detailed: bool  # whether to return every position's logits and the evidence for a gate
    # A backend that can choose tokens heeds the rest. Any other returns logits.
    draws: tuple[Draw | None, ...] = ()  # for each row; None if the host must choose
    needs_logits: bool = True
    repeats: bool = False  # whether the next step is likely to decode the same rows, from the tokens chosen now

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

    def run(self, step: Step) -> Mapping[str, NDArray[Any]]:
        """Returns new arrays of `step.output_shapes`.

        If it chooses tokens, it adds "tokens" [B], which are negative where the logits are not finite. It then leaves
        the logits out unless the step needs them.
        """

    def move_row(self, source: int, destination: int, length: int) -> None:
        """Copies the first `length` positions of one cache row to another."""

    def clear_row(self, row: int, length: int) -> None:
        """Keeps the first `length` positions from the row's next user. A mask is not enough: a NaN passes through."""


def cache_names(layers: int) -> list[str]:
    """The graph's cache inputs. Each has an output of the same name with `updated_` before it."""
    return [f"{kind}_cache.{layer}" for layer in range(layers) for kind in ("key", "value")]
