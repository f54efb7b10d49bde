"""Checks and times the `triton` target on a full-size random OLMoE, beside transformers and the GPU's ceilings.

python -m benchmarks.gpu [--layers 16] [--minutes 7.5]
"""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import typer

from benchmarks.gpu_ceilings import Ceilings, measure_ceilings
from benchmarks.gpu_model import RandomModel
from benchmarks.gpu_peer import Timed, decoding, prefilling
from benchmarks.random_checkpoint import OLMOE
from moeforge.runtime import Engine
from moeforge.runtime.compatibility import installed, interprets_triton
from moeforge.runtime.scoring import Scoring
from moeforge.runtime.self_check import position_errors
from moeforge.runtime.throughput import DECODE_TOKENS, SHORT_PROMPT_TOKENS, Rate, decode_rate, prefill_rate

NOISE_LIMIT = 2  # times the error of transformers in bfloat16
GRAPH_WARM_UPS = 3  # torch.compile compiles, then records its CUDA graph, then replays it
MATRIX_SIDE = 8192
LAYER_BYTES, OTHER_BYTES = 1.7e9, 9e9  # of GPU memory: both sides' weights, then the reference and activations


@dataclass(frozen=True)
class Case:
    rows: int
    prompt: int  # tokens in each row
    steps: int = 0  # of decode. With none, it is the prefill that is timed

    def __str__(self) -> str:
        return f"Decode, {self.rows} row{'s' * (self.rows > 1)}" if self.steps else f"Prefill of {self.prompt}"


@dataclass(frozen=True)
class Method:
    cases: Sequence[Case]  # the most telling first, in case time runs out
    checked_positions: int
    warm_ups: int
    repeats: int

    def rate(self, run: Timed, is_graphed: bool = False) -> Rate:
        warm_ups = self.warm_ups * (GRAPH_WARM_UPS if is_graphed else 1)
        return Rate.of([run() for _ in range(warm_ups + self.repeats)][warm_ups:])


ONE_ROW, *MANY_ROWS = (Case(rows, SHORT_PROMPT_TOKENS, DECODE_TOKENS) for rows in (1, 16, 64))
METHOD = Method([ONE_ROW, Case(1, 512), Case(1, 4096), *MANY_ROWS], checked_positions=16, warm_ups=1, repeats=5)


def main(layers: int = 16, minutes: float = 7.5) -> None:
    """`minutes` is for the whole run: transformers is compiled for as many cases as it leaves time for."""
    if interprets_triton() or not torch.cuda.is_available():
        _log("This benchmark needs an NVIDIA GPU, a build of torch for CUDA, and TRITON_INTERPRET unset.")
        raise typer.Exit(2)
    if (free := torch.cuda.mem_get_info()[0]) < (needed := OTHER_BYTES + layers * LAYER_BYTES):
        _log(f"This needs {needed / 1e9:.0f} GB of GPU memory, and {free / 1e9:.0f} GB is free. Give fewer LAYERS.")
        raise typer.Exit(2)
    versions = ", ".join(f"{name} {installed(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{torch.cuda.get_device_name()}, {versions}. Random OLMoE of {layers} layers, in bf16.")
    deadline = psutil.Process().create_time() + 60 * minutes
    if not compare(OLMOE | {"num_hidden_layers": layers}, METHOD, measure_ceilings("cuda", MATRIX_SIDE), deadline):
        raise typer.Exit(1)


def compare(settings: Mapping[str, Any], method: Method, ceilings: Ceilings, deadline: float) -> bool:
    """Prints the tables. Times nothing, and returns False, if the logits are wrong."""
    print(f"Copy: {ceilings.bytes_per_second / 1e12:.2f} TB/s. Matrix product: {ceilings.flops / 1e12:.0f} TFLOP/s.")
    context = max(case.prompt + case.steps for case in method.cases) + 1  # the last token is made, but not read
    _log("Making the model")
    model = RandomModel({**settings, "max_position_embeddings": context})
    spec, random = model.checkpoint.architecture.spec, np.random.default_rng(0)
    tokens, engines = {}, {}
    for case in method.cases:
        length = case.prompt + min(case.steps, method.checked_positions)
        tokens[case] = random.integers(spec.vocabulary, size=(case.rows, length)).tolist()
        engines[case] = model.engine(case.rows, context if case.rows == 1 else case.prompt + case.steps + 1)
    _log("Compiling the kernels, and checking their logits")
    if not _check(model, engines, tokens, method.checked_positions):
        return False

    prompts = {case: [row[: case.prompt] for row in rows] for case, rows in tokens.items()}
    ours = {}
    for case, engine in engines.items():
        decode = partial(decode_rate, engine, prompts[case], case.steps)
        ours[case] = method.rate(decode if case.steps else partial(prefill_rate, engine, prompts[case][0]))
        _log(f"{case}, moeforge: {_cell(ours[case])}")
        engine.close()
    theirs = _time_peer(model.peer, prompts, method, deadline)

    print("\n| Tokens/s | moeforge | transformers | Its fastest way | Ratio | Ceiling | Share of it |")
    print("|---" * 7 + "|")
    for case, rate in ours.items():
        way, peer = max(theirs[case].items(), key=lambda timed: timed[1].median)
        step = (1, case.prompt + case.steps // 2) if case.steps else (case.prompt, 0)
        ceiling = ceilings.tokens_per_second(spec, case.rows, *step)
        ratio, share = rate.median / peer.median, rate.median / ceiling
        print(f"| {case} | {_cell(rate)} | {_cell(peer)} | {way} | {ratio:.2f}x | {ceiling:,.0f} | {share:.0%} |")
    return True


def _check(
    model: RandomModel, engines: Mapping[Case, Engine], tokens: Mapping[Case, list[list[int]]], last: int
) -> bool:
    """An error is the worst row's median over its `last` positions, since rounding tips a router at a few."""
    expected = model.reference_logits([row for rows in tokens.values() for row in rows], last)
    print("\n| Logits' error against float32 | moeforge | transformers in bf16 | |\n|---|---|---|---|")
    verdicts = []
    for case, rows in tokens.items():
        scorings = [Scoring(row, case.prompt) for row in rows]
        for _ in engines[case].run(scorings):
            pass
        ours = np.stack([scoring.outputs["logits"][-last:] for scoring in scorings])
        output = model.peer(torch.tensor(rows, device=model.peer.device), use_cache=False, logits_to_keep=last)
        exact, expected = np.split(expected, [case.rows])
        error, noise = (
            np.median(position_errors(logits, exact), axis=1).max()
            for logits in (ours, output.logits.float().cpu().numpy())
        )
        verdicts.append(bool(error <= NOISE_LIMIT * noise))
        print(f"| {case} | {error:.2%} | {noise:.2%} | {'pass' if verdicts[-1] else 'FAIL'} |", flush=True)
    return all(verdicts)


def _time_peer(
    model: Any, prompts: Mapping[Case, list[list[int]]], method: Method, deadline: float
) -> dict[Case, dict[str, Rate]]:
    """Each case in each way that there is time for."""
    ways = [(case, "grouped_mm", compiled) for compiled in (False, True) for case in prompts]
    # As `generate` does to decode, which pays while rows share few experts.
    ways.insert(len(prompts) + 1, (method.cases[0], "batched_mm", True))
    rates: dict[Case, dict[str, Rate]] = {case: {} for case in prompts}
    longest = 0.0
    for case, experts, compiled in ways:
        way, start = f"{experts}, {'compiled' if compiled else 'NOT compiled'}", time.time()
        if compiled and start + longest > deadline:
            print(f"{case}: no time was left for transformers with {way}. Give more MINUTES.")
            continue
        ids = torch.tensor(prompts[case], device=model.device)
        make = partial(decoding, steps=case.steps) if case.steps else prefilling
        try:
            run = make(model, ids, experts=experts, compiled=compiled)
            rates[case][way] = method.rate(run, is_graphed=compiled)
            _log(f"{case}, transformers with {way}: {_cell(rates[case][way])}")
        except Exception as error:  # the compiler's have no narrower base, and must not cost the other figures
            if not compiled:
                raise
            print(f"{case}: transformers failed with {way}: {error!r:.200}")
        longest = max(longest, time.time() - start)
    return rates


def _cell(rate: Rate) -> str:
    return f"{rate.median:,.0f} ({rate.lowest:,.0f} to {rate.highest:,.0f})"


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    typer.run(main)
