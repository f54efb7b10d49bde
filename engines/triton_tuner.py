"""Tunes the kernels' tiles on the GPU that builds a bundle.

The choices are kept in the bundle, so that it is gated with them and gives the same results at every load.
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from moeforge.engines.job import Job
from moeforge.runtime.backend import Step
from moeforge.runtime.manifest import Plan
from moeforge.runtime.triton.backend import TILINGS, TritonBackend, open_backend, rows_with_room
from moeforge.triton_ops.launching import INTERPRETED

SECONDS = 50  # no candidate is begun after them, and one takes a few to compile
LEAST_GAIN = 0.01  # of a whole step. Less may be noise
LEAST_BYTES_PER_TOKEN = 10**8  # below this the launches take the time, whatever the tiles
BATCH_ROWS = 16
PROMPT_TOKENS = (512, 4096)
TIMING_SECONDS = 0.1


def tune_bundle(plan: Plan, job: Job) -> None:
    """If the GPU cannot take the bundle it is left untuned, and the gate says why."""
    assert plan.gpu is not None
    if INTERPRETED or not torch.cuda.is_available() or plan.gpu.weight_bytes_per_token < LEAST_BYTES_PER_TOKEN:
        return
    if rows := min(rows_with_room(plan), job.max_batch, BATCH_ROWS):
        job.progress("Tuning the kernels for this GPU")
        deadline = time.monotonic() + SECONDS
        backend = open_backend(job.folder, job.dimensions, plan, rows, {})
        steps = typical_steps(job.dimensions.vocabulary, rows, plan.chunk)
        choices = tune(backend, steps, deadline, seconds_per_step)
        (job.folder / TILINGS).write_text(json.dumps({torch.cuda.get_device_name(): choices}, indent=2), "utf-8")


def typical_steps(vocabulary: int, rows: int, chunk: int) -> list[Step]:
    """The most important first, since time may run out."""
    shapes = dict.fromkeys([(1, 1), (rows, 1), *((1, min(tokens, chunk)) for tokens in PROMPT_TOKENS)])
    random = np.random.default_rng(0)
    return [
        Step(0, random.integers(vocabulary, size=shape), np.zeros(shape[0], np.int64), False, needs_logits=False)
        for shape in shapes
    ]


def tune(
    backend: TritonBackend, steps: Sequence[Step], deadline: float, cost: Callable[[TritonBackend, Step], float]
) -> dict[str, str]:
    """Changes one matmul's tiling at a time, and times the whole step, because neighbouring kernels overlap."""
    choices: dict[str, str] = {}
    settled: set[str] = set()
    for step in steps:
        if time.monotonic() > deadline:
            break
        backend.retune(choices)
        least, offered = cost(backend, step), backend.tuning.candidates
        trials = [(name, tiling) for name, tilings in offered.items() if name not in settled for tiling in tilings[1:]]
        for name, tiling in trials:
            if time.monotonic() > deadline:
                break
            backend.retune(choices | {name: tiling})
            try:
                found = cost(backend, step)
            except OutOfResources:  # this GPU has too little shared memory for it
                continue
            if found < (1 - LEAST_GAIN) * least:
                least, choices[name] = found, tiling
        settled |= offered.keys()
    return choices


def seconds_per_step(backend: TritonBackend, step: Step) -> float:
    backend.run(step)  # which compiles and captures
    times = [time.perf_counter()]
    while times[-1] - times[0] < TIMING_SECONDS:
        backend.run(step)
        times.append(time.perf_counter())
    return float(statistics.median(np.diff(times)))
