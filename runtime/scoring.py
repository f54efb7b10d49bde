"""A request that is fed known tokens and keeps the outputs at every position."""

from collections.abc import Mapping, Sequence

import numpy as np

from moeforge.runtime.backend import Floats
from moeforge.runtime.request import Request


class Scoring(Request):
    """Prefills the first `prefilled` tokens, and takes the others through cached decode."""

    def __init__(self, tokens: Sequence[int], prefilled: int) -> None:
        super().__init__(tokens[:prefilled])
        self.outputs: dict[str, Floats] = {}  # each [tokens, ...]
        self._forced = tokens

    @property
    def detailed(self) -> bool:
        return True

    def record(self, outputs: Mapping[str, Floats]) -> None:
        for name, array in outputs.items():
            if name not in self.outputs:
                self.outputs[name] = np.empty((len(self._forced), array.shape[1]), np.float32)
            self.outputs[name][self.cached - len(array) : self.cached] = array

    def advance(self, logits: Floats) -> None:
        if self.cached < len(self._forced):
            self.tokens.append(self._forced[self.cached])
        else:
            self.finished = True
