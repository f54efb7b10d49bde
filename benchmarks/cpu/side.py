"""What each program under comparison must be able to do."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import psutil

from benchmarks.cpu.divergence import Truth

SHORT, LONG, STEPS = 16, 512, 64


@dataclass(frozen=True)
class Case:
    """Times `steps` of decode after a prompt, or the prompt itself if there are none."""

    name: str
    prompt: int
    steps: int
    rows: int = 1
    sampled: bool = False  # also keeps a batch's rows from settling on the same tokens, and so the same experts

    def prompts(self, vocabulary: int) -> list[list[int]]:
        ids: list[list[int]] = np.random.default_rng().integers(vocabulary, size=(self.rows, self.prompt)).tolist()
        return ids


DECODE = Case("Decode", SHORT, STEPS)
CASES = (
    DECODE,
    Case("Decode with sampling", SHORT, STEPS, sampled=True),
    Case("Decode after 2,000", 2000, STEPS),
    Case("Decode of 16 rows", SHORT, STEPS // 2, rows=16, sampled=True),
    Case(f"Prefill of {LONG}", LONG, 0),
)


@dataclass(frozen=True)
class Start:
    """Of a new process, with the model's files in the page cache."""

    load_seconds: float
    first_token_seconds: float  # for a SHORT prompt
    peak_bytes: int  # resident, after a LONG one


class Side(Protocol):
    name: str
    size: int  # of its files

    def rate(self, case: Case) -> float | None:
        """Tokens per second, or None if it is not timed in this case."""

    def start(self) -> Start | None: ...

    def divergence(self, truth: Truth) -> float: ...


def output_of(command: Sequence[object]) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def peak_bytes(command: Sequence[object]) -> int:
    """Polled, since the system's own figure for a child starts at its parent's."""
    with tempfile.TemporaryFile() as log:
        child, peak = psutil.Popen(list(map(str, command)), stdout=log, stderr=log), 0
        while child.poll() is None:
            time.sleep(0.02)
            with contextlib.suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
    return peak
