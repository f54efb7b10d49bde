"""Times a CPU bundle beside transformers in bfloat16, in interleaved runs of one process.

python -m benchmarks.against_transformers granite [--precision int8] [--threads 2]
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM

from moeforge.pipeline import build
from moeforge.pipeline.source import find_source
from moeforge.pipeline.terminal import progress_bars
from moeforge.runtime import Engine
from moeforge.runtime.throughput import DECODE_TOKENS, SHORT_PROMPT_TOKENS, Rate, decode_rate, prefill_rate

SETTLE_SECONDS = 0.5  # each side's idle threads spin for a while, and must not do so in the other's run


class Peer:
    """transformers with its default kernels, in a bare loop without the overhead of `generate`."""

    def __init__(self, model: str) -> None:
        source = find_source(model)
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            source.fetch(source.needed_files()), dtype=torch.bfloat16
        )

    @torch.inference_mode()
    def prefill_rate(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        self._model(torch.tensor([prompt]), logits_to_keep=1)
        return len(prompt) / (time.perf_counter() - start)

    @torch.inference_mode()
    def decode_rate(self, prompt: list[int], steps: int) -> float:
        output = self._model(torch.tensor([prompt]), logits_to_keep=1)
        start = time.perf_counter()
        for _ in range(steps):
            output = self._model(output.logits.argmax(-1), cache=output.cache)
        return steps / (time.perf_counter() - start)


def main(model: str, precision: str = "int8", threads: int = 2, prefill: int = 512, repeats: int = 5) -> None:
    with progress_bars() as progress:
        bundle = build(model, target="cpu", precision=precision, progress=progress)
    engine = Engine.load(bundle, threads=threads, max_batch=1)
    torch.set_num_threads(threads)
    peer = Peer(model)

    long = np.random.default_rng(0).integers(engine.bundle.manifest.dimensions.vocabulary, size=prefill).tolist()
    short = long[:SHORT_PROMPT_TOKENS]
    cases: dict[str, tuple[Callable[[], float], Callable[[], float]]] = {
        "Decode": (lambda: decode_rate(engine, [short], DECODE_TOKENS), lambda: peer.decode_rate(short, DECODE_TOKENS)),
        f"Prefill of {prefill}": (lambda: prefill_rate(engine, long), lambda: peer.prefill_rate(long)),
    }
    print(f"| Tokens/s, {threads} threads | moeforge {precision} | transformers bfloat16 | Ratio |\n|---|---|---|---|")
    for name, sides in cases.items():
        runs = [[_settled(side) for side in sides] for _ in range(1 + repeats)][1:]  # the first warms up
        ours, theirs = (Rate.of(rates) for rates in zip(*runs, strict=True))
        cells = (f"{rate.median:.1f} ({rate.lowest:.1f} to {rate.highest:.1f})" for rate in (ours, theirs))
        print(f"| {name} | {' | '.join(cells)} | {ours.median / theirs.median:.2f}x |", flush=True)


def _settled(run: Callable[[], float]) -> float:
    time.sleep(SETTLE_SECONDS)
    return run()


if __name__ == "__main__":
    typer.run(main)
