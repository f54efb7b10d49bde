"""Checks and times the `triton` target on a full-size random OLMoE, beside transformers and the GPU's ceilings.

python -m benchmarks.gpu [--layers 16] [--minutes 7.5]
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import typer

from benchmarks.gpu_cases import METHOD, Case, Method
from benchmarks.gpu_ceilings import Ceilings, measure_ceilings
from benchmarks.gpu_model import RandomModel
from benchmarks.gpu_peer import peer_run
from benchmarks.gpu_peer_workers import Failure, PeerWorkers
from benchmarks.random_checkpoint import OLMOE
from moeforge.runtime import Engine
from moeforge.runtime.backend import Floats
from moeforge.runtime.compatibility import installed, interprets_triton
from moeforge.runtime.engine import Settings
from moeforge.runtime.scoring import Scoring
from moeforge.runtime.self_check import position_errors
from moeforge.runtime.throughput import Rate, decode_rate, prefill_rate

NOISE_LIMIT = 2  # times the error of transformers in bfloat16
MATRIX_SIDE = 8192
LAYER_BYTES, OTHER_BYTES = 2.5e9, 20e9  # of GPU memory: all sides' weights; the reference, caches and peers' processes
SAMPLED = Settings(temperature=0.8, top_k=50, top_p=0.9, seed=0)

Tokens = Mapping[Case, list[list[int]]]


def main(layers: int = 16, minutes: float = 7.5) -> None:
    """`minutes` is for the whole run: a case that transformers has not compiled by then is timed as it is."""
    if interprets_triton() or not torch.cuda.is_available():
        _log("This benchmark needs an NVIDIA GPU, a build of torch for CUDA, and TRITON_INTERPRET unset.")
        raise typer.Exit(2)
    if (free := torch.cuda.mem_get_info()[0]) < (needed := OTHER_BYTES + layers * LAYER_BYTES):
        _log(f"This needs {needed / 1e9:.0f} GB of GPU memory, and {free / 1e9:.0f} GB is free. Give fewer LAYERS.")
        raise typer.Exit(2)
    versions = ", ".join(f"{name} {installed(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{torch.cuda.get_device_name()}, {versions}. Random OLMoE of {layers} layers.")
    deadline = psutil.Process().create_time() + 60 * minutes
    if not compare(OLMOE | {"num_hidden_layers": layers}, METHOD, measure_ceilings("cuda", MATRIX_SIDE), deadline):
        raise typer.Exit(1)


def compare(settings: Mapping[str, Any], method: Method, ceilings: Ceilings, deadline: float) -> bool:
    """Prints the tables. Times nothing, and returns False, if the logits are wrong."""
    print(f"Copy: {ceilings.bytes_per_second / 1e12:.2f} TB/s. Matrix product: {ceilings.flops / 1e12:.0f} TFLOP/s.")
    context = max(case.prompt + case.steps for case in method.cases) + 1  # the last token is made, but not read
    _log("Making the model")
    model = RandomModel({**settings, "max_position_embeddings": context})
    random, tokens = np.random.default_rng(0), {}
    for case in method.cases:
        length = case.prompt + min(case.steps, method.checked_positions)
        tokens[case] = random.integers(model.spec.vocabulary, size=(case.rows, length)).tolist()
    prompts = {case: [row[: case.prompt] for row in rows] for case, rows in tokens.items()}

    with PeerWorkers(model.peer, prompts, method, deadline) as workers:
        _log("Compiling the kernels, and checking their logits")
        engines = {
            (precision, case): model.engine(
                precision, case.rows, context if case.rows == 1 else case.prompt + case.steps + 1
            )
            for precision in method.precisions
            for case in method.cases
        }
        if not _check(model, engines, tokens, method.checked_positions):
            return False
        _log("Waiting for transformers to compile")
        workers.await_compilation()
        theirs = {case: _time_peer(model.peer, workers, case, prompts[case], method) for case in method.cases}

    print("\n| Tokens/s | moeforge | transformers in bf16 | Its fastest way | Ratio | Ceiling | Share of it |")
    print("|---" * 7 + "|")
    for (precision, case), engine in engines.items():
        decode = partial(decode_rate, engine, prompts[case], case.steps)
        runs = {f"{case}": decode if case.steps else partial(prefill_rate, engine, prompts[case][0])}
        if case == method.cases[0]:
            runs[f"{case}, sampled"] = partial(decode, **SAMPLED)
        step = (1, case.prompt + case.steps // 2) if case.steps else (case.prompt, 0)
        ceiling, (way, peer) = ceilings.tokens_per_second(model.spec, precision, case.rows, *step), theirs[case]
        for name, run in runs.items():
            rate = method.rate(run)
            figures = f"{rate.median / peer.median:.2f}x | {ceiling:,.0f} | {rate.median / ceiling:.0%}"
            print(f"| {precision}: {name} | {_cell(rate)} | {_cell(peer)} | {way} | {figures} |", flush=True)
    return True


def _check(model: RandomModel, engines: Mapping[tuple[str, Case], Engine], tokens: Tokens, last: int) -> bool:
    """An error is the worst row's median over its `last` positions, since rounding tips a router at a few."""
    print("\n| Logits' error against float32 | moeforge | transformers in bf16 | |\n|---|---|---|---|")
    passages, noise, verdicts = [row for rows in tokens.values() for row in rows], {}, []
    expected: dict[tuple[str, Case], Floats] = {}
    for (precision, case), engine in engines.items():
        if (precision, case) not in expected:
            ends = np.cumsum([each.rows for each in tokens])
            parts = np.split(model.reference_logits(precision, passages, last), ends[:-1])
            expected |= {(precision, each): part for each, part in zip(tokens, parts, strict=True)}
        if case not in noise:  # at the first precision, which is that of transformers
            ids = torch.tensor(tokens[case], device=model.peer.device)
            logits = model.peer(ids, use_cache=False, logits_to_keep=last).logits.float().cpu().numpy()
            noise[case] = _error(logits, expected[precision, case])
        scorings = [Scoring(row, case.prompt) for row in tokens[case]]
        for _ in engine.run(scorings):
            pass
        error = _error(np.stack([scoring.outputs["logits"][-last:] for scoring in scorings]), expected[precision, case])
        verdicts.append(error <= NOISE_LIMIT * noise[case])
        print(
            f"| {precision}: {case} | {error:.2%} | {noise[case]:.2%} | {'pass' if verdicts[-1] else 'FAIL'} |",
            flush=True,
        )
    return all(verdicts)


def _error(logits: Floats, exact: Floats) -> float:
    return float(np.median(position_errors(logits, exact), axis=1).max())


def _time_peer(
    model: Any, workers: PeerWorkers, case: Case, prompts: list[list[int]], method: Method
) -> tuple[str, Rate]:
    """Its fastest way. Uncompiled decode waits for Python at every operator, so it is only a last resort."""
    rates = {}
    for experts, rate in workers.rates(case):
        if isinstance(rate, Failure):
            _log(f"{case}: transformers was not compiled with {experts}: {rate.reason}.")
        else:
            rates[f"{experts}, compiled"] = rate
    if not (rates and case.steps):
        rates["grouped_mm, NOT compiled"] = method.rate(peer_run(model, case, "grouped_mm", prompts, compiled=False))
    for way, rate in rates.items():
        _log(f"{case}, transformers with {way}: {_cell(rate)}")
    return max(rates.items(), key=lambda timed: timed[1].median)


def _cell(rate: Rate) -> str:
    return f"{rate.median:,.0f} ({rate.lowest:,.0f} to {rate.highest:,.0f})"


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    typer.run(main)
