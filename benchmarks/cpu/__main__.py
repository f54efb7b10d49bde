"""python -m benchmarks.cpu granite [--llama-cpp FOLDER] [--text FILE] [--chart FILE.svg]"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from benchmarks.cpu.bandwidth import bytes_per_second
from benchmarks.cpu.divergence import find_truth
from benchmarks.cpu.llama_cpp import KINDS, LlamaCpp
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.results import Results
from benchmarks.cpu.side import CASES, DECODE, Side
from benchmarks.cpu.torch_peer import Transformers
from moeforge.gates.overlap import expect_unseen
from moeforge.gates.texts import probe_texts, read_texts
from moeforge.pipeline import build
from moeforge.pipeline.opening import open_source
from moeforge.pipeline.source import find_source
from moeforge.pipeline.terminal import progress_bars
from moeforge.runtime.progress import Advance
from moeforge.runtime.throughput import Rate

SETTLE_SECONDS = 0.3  # a side's idle threads may spin for a while, and must not do so in another's run


def main(
    model: str,
    precision: Annotated[str, Option(help="One, or a list with commas.")] = "int8,int4",
    llama_cpp: Annotated[Path | None, Option(help="A folder with its bin/ and the model's GGUF files.")] = None,
    transformers: bool = True,
    kl: bool = True,
    text: Annotated[Path | None, Option(help="To measure KL on.", show_default="the gate's probe")] = None,
    calibration_text: Path | None = None,
    threads: int = 2,
    repeats: int = 3,
    case: Annotated[list[str] | None, Option(help="A row to time. May be repeated.", show_default="all")] = None,
    chart: Path | None = None,
) -> None:
    with progress_bars() as progress, tempfile.TemporaryDirectory() as scratch:
        ours: list[Ours] = []
        sides: list[Side] = []
        peers = {}
        for each in precision.split(","):
            calibration = calibration_text if each == "int4" else None
            bundle = build(model, target="cpu", precision=each, calibration_text=calibration, progress=progress)
            ours.append(Ours(bundle, threads))
            sides.append(ours[-1])
            if llama_cpp and each in KINDS:
                sides.append(LlamaCpp(llama_cpp, each, threads))
                peers[ours[-1].name] = sides[-1].name
        source = find_source(model)
        checkpoint = open_source(source, Path(scratch), progress)
        torch.set_num_threads(threads)
        if transformers:
            sides.append(Transformers(checkpoint.folder))
            peers = peers or dict.fromkeys((side.name for side in ours), Transformers.name)

        results = Results([side.name for side in sides], peers)
        _time(sides, case, repeats, threads, results, progress("Timing"))
        for side in ours if DECODE.name in results.runs else ():
            read = results.median(DECODE.name, side.name) * side.bytes_per_token() / 1e9
            results.add("Weights read in decode, GB/s", side.name, read)
            results.add("Share of memory's bandwidth", side.name, read / statistics.median(results.bandwidths))

        if kl and (tokenizer := ours[0].engine.tokenizer):
            advance, texts = progress("Measuring KL"), read_texts(text) if text else probe_texts()
            for side in ours:
                expect_unseen(texts, side.engine.bundle.folder)
            truth = find_truth(checkpoint, tokenizer, "\n\n".join(each.plain for each in texts))
            for done, other in enumerate(sides, start=1):
                results.add("KL from float32", other.name, other.divergence(truth))
                advance(done, len(sides))

    memory = "{median:.0f} GB/s ({lowest:.0f} to {highest:.0f})".format(**vars(Rate.of(results.bandwidths)))
    print(f"{source.name} on {threads} threads, in tokens per second. Memory reads at {memory}.\n\n{results.table()}")
    if chart and peers:
        results.draw(chart, f"{source.name}, {threads} threads")


def _time(
    sides: Sequence[Side], names: Sequence[str] | None, repeats: int, threads: int, results: Results, advance: Advance
) -> None:
    """The sides take turns, so that a slow spell of the machine falls on all of them."""
    cases = [case for case in CASES if not names or case.name in names]
    for side in sides:
        side.rate(DECODE)  # warms the page cache
    for done, case in enumerate(cases * repeats, start=1):
        results.bandwidths.append(bytes_per_second(threads) / 1e9)
        for side in sides:
            time.sleep(SETTLE_SECONDS)
            results.add(case.name, side.name, side.rate(case))
        advance(done, len(cases) * repeats)
    for side in sides:
        if start := side.start():
            results.add("Load, s", side.name, start.load_seconds)
            results.add("Start to first token, s", side.name, start.first_token_seconds)
            results.add("Peak memory, GB", side.name, start.peak_bytes / 1e9)
        results.add("Files, GB", side.name, side.size / 1e9)


if __name__ == "__main__":
    typer.run(main)
