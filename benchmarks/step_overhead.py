"""Times what a decode step of one row spends outside the backend: scheduling, sampling and detokenising.

python -m benchmarks.step_overhead BUNDLE [--threads 2]
"""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import typer

from moeforge.runtime.backend import Backend, Floats, Step
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.engine import Engine, Settings
from moeforge.runtime.sampling import warm_up

PROMPT = "The ferry left an hour late, and"
CASES = {
    "greedy": Settings(),
    "temperature 1": Settings(temperature=1),
    "temperature 0.8, top-p 0.9": Settings(temperature=0.8, top_p=0.9),
    "temperature 0.8, top-k 40, top-p 0.9": Settings(temperature=0.8, top_k=40, top_p=0.9),
}


class Timed:
    """A backend that notes when each step begins and ends."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.rows = backend.rows
        self.moments: list[float] = []

    def run(self, step: Step) -> Mapping[str, Floats]:
        self.moments.append(time.perf_counter())
        outputs = self._backend.run(step)
        self.moments.append(time.perf_counter())
        return outputs

    def move_row(self, source: int, destination: int, length: int) -> None:
        self._backend.move_row(source, destination, length)

    def clear_row(self, row: int, length: int) -> None:
        self._backend.clear_row(row, length)


def main(bundle: Path, threads: int = 2, tokens: int = 200) -> None:
    opened = open_bundle(bundle)
    backend = Timed(load_backend(opened, 1, threads))
    engine = Engine(opened, backend)
    warm_up()
    print("| Sampling | In the backend, ms | Outside it, ms |\n|---|---|---|")
    for name, settings in CASES.items():
        backend.moments.clear()
        engine.generate([PROMPT], **settings | Settings(max_new_tokens=tokens, ignore_eos=True, seed=0))
        spans = 1000 * np.diff(backend.moments[2:])  # after the prefill
        print(f"| {name} | {spans[0::2].mean():.2f} | {spans[1::2].mean():.3f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
