"""Runs an engine over passages and records its outputs. The logits go to a file, since they can take gigabytes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from moeforge.gates.passages import Passage
from moeforge.runtime import Engine
from moeforge.runtime.backend import Floats
from moeforge.runtime.progress import Advance
from moeforge.runtime.scoring import Scoring
from moeforge.runtime.trials import SCORING_ROWS


class LogitFile:
    """A float32 array of [positions, vocabulary]. It is not mapped, so that it never counts as the process's memory."""

    def __init__(self, file: IO[bytes], vocabulary: int) -> None:
        self._file = file
        self._vocabulary = vocabulary

    def write(self, first: int, logits: Floats) -> None:
        self._file.seek(4 * first * self._vocabulary)
        self._file.write(np.ascontiguousarray(logits).data)

    def read(self, first: int, count: int) -> Floats:
        self._file.seek(4 * first * self._vocabulary)
        return np.frombuffer(bytearray(self._file.read(4 * count * self._vocabulary)), np.float32).reshape(count, -1)


def record(engine: Engine, passages: Sequence[Passage], logits: LogitFile, advance: Advance) -> dict[str, Floats]:
    """Returns the probes and router logits. The engine's own scheduler runs it, so rows move and are used again."""
    starts = list(itertools.accumulate((len(passage.tokens) for passage in passages), initial=0))
    recordings = [_Recording(passage, logits, start) for passage, start in zip(passages, starts, strict=False)]
    for first in range(0, len(recordings), SCORING_ROWS):
        together = recordings[first : first + SCORING_ROWS]
        for _ in engine.run(together):
            advance(starts[first] + sum(recording.cached for recording in together), starts[-1])
    return {name: np.concatenate([each.outputs[name] for each in recordings]) for name in recordings[0].outputs}


class _Recording(Scoring):
    def __init__(self, passage: Passage, logits: LogitFile, start: int) -> None:
        super().__init__(passage.tokens, passage.prefilled)
        self._logits = logits
        self._start = start

    def record(self, outputs: Mapping[str, Floats]) -> None:
        self._logits.write(self._start + self.cached - len(outputs["logits"]), outputs["logits"])
        super().record({name: array for name, array in outputs.items() if name != "logits"})
