"""Times an engine through its public interface, sampling and detokenising included, and with no prefix reused."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from moeforge.runtime.engine import Engine, Settings
from moeforge.runtime.progress import Advance

PREFILL_TOKENS = 512
SHORT_PROMPT_TOKENS = 16
DECODE_TOKENS = 64
REPEATS = 3


@dataclass(frozen=True)
class Rate:
    """Tokens per second over several runs."""

    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, rates: Sequence[float]) -> "Rate":
        return cls(statistics.median(rates), min(rates), max(rates))


def prefill_rate(engine: Engine, prompt: Sequence[int]) -> float:
    start = time.perf_counter()
    engine.generate([prompt], max_new_tokens=1, reuse_prefix=False)
    return len(prompt) / (time.perf_counter() - start)


def decode_rate(engine: Engine, prompts: Sequence[Sequence[int]], steps: int, **sampling: Unpack[Settings]) -> float:
    """From the moment that every row has its first token. There must be a row for each prompt."""
    settings = sampling | Settings(max_new_tokens=steps + 1, ignore_eos=True, reuse_prefix=False)
    generations = [engine.prepare(prompt, **settings) for prompt in prompts]
    times = [time.perf_counter() for _ in engine.run(generations)]
    return len(prompts) * steps / (times[-1] - times[-1 - steps])


def measure_throughput(engine: Engine, advance: Advance) -> dict[str, Rate]:
    """By a description of each case. Lengths shrink to fit a small context."""
    random = np.random.default_rng(0)

    def prompts(rows: int, length: int) -> list[list[int]]:
        ids: list[list[int]] = random.integers(
            engine.bundle.manifest.dimensions.vocabulary, size=(rows, length)
        ).tolist()
        return ids

    long, short = min(PREFILL_TOKENS, engine.context), min(SHORT_PROMPT_TOKENS, engine.context // 2)
    steps = min(DECODE_TOKENS, engine.context - short)
    cases = {
        f"prefill of {long} tokens": lambda: prefill_rate(engine, prompts(1, long)[0]),
        "decode": lambda: decode_rate(engine, prompts(1, short), steps),
    }
    if engine.rows > 1:
        cases[f"decode of {engine.rows} rows"] = lambda: decode_rate(engine, prompts(engine.rows, short), steps)

    cases["decode"]()  # warms the caches and the allocator
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for done, name in enumerate(list(cases) * REPEATS, start=1):
        rates[name].append(cases[name]())
        advance(done, len(cases) * REPEATS)
    return {name: Rate.of(runs) for name, runs in rates.items()}
