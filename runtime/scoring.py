"""A request that is fed known tokens and keeps the outputs at every position."""

from collections.abc import Mapping, Sequence

import numpy as np

from moeforge.runtime.backend import Floats
from moeforge.runtime.request import Request


class Scoring(Request):
    """Prefills the first `prefilled` tokens, and takes the others through cached decode.

    Its outputs begin after any prefix that it reuses, and its logits no earlier than position `first_logits`:
    those of a long sequence can take gigabytes.
    """

    def __init__(
        self, tokens: Sequence[int], prefilled: int, first_logits: int = 0, reuse_prefix: bool = False
    ) -> None:
        super().__init__(tokens[:prefilled], shares_prefix=reuse_prefix)
        self.outputs: dict[str, Floats] = {}  # each [tokens, ...]
        self._forced = tokens
        self._first_logits = first_logits

    @property
    def detailed(self) -> bool:
        return True

    def record(self, outputs: Mapping[str, Floats]) -> None:
        for name, array in outputs.items():
            first = max(self.reused, self._first_logits if name == "logits" else 0)
            if name not in self.outputs:
                self.outputs[name] = np.empty((len(self._forced) - first, array.shape[1]), np.float32)
            if (end := self.cached - first) > 0:
                self.outputs[name][max(0, end - len(array)) : end] = array[-end:]

    def advance(self, logits: Floats) -> None:
        if self.cached < len(self._forced):
            self.tokens.append(self._forced[self.cached])
        else:
            self.finished = True
