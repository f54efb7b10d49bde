"""llama.cpp through its own benchmarks, which neither sample nor detokenise."""

import json
import re
import tempfile
import time
from pathlib import Path

from benchmarks.cpu.divergence import LENGTH, Truth
from benchmarks.cpu.side import LONG, SHORT, Case, Start, output_of, peak_bytes

# The peer of each precision; the first that is there.
KINDS = {"int8": ("Q8_0",), "int4": ("Q4_K_M-imatrix", "Q4_K_M")}


class LlamaCpp:
    def __init__(self, folder: Path, precision: str, threads: int) -> None:
        """`folder` has bin/llama-bench, -batched-bench and -perplexity, and one model's NAME-KIND.gguf files."""
        found = {kind: files for kind in KINDS[precision] if (files := list(folder.glob(f"*-{kind}.gguf")))}
        kind, files = next(iter(found.items()), (KINDS[precision][-1], []))
        if len(files) != 1:
            raise SystemExit(f"{folder} must hold one file named NAME-{kind}.gguf, and has {len(files)}.")
        self.name, self.size = f"llama.cpp {kind}", files[0].stat().st_size
        self._programs, self._common = folder / "bin", ("-m", files[0], "-t", threads)
        self._flash_attention: dict[Case, str] = {}

    def rate(self, case: Case) -> float:
        """The first run of a case finds whether it is faster with flash attention or without."""
        if case in self._flash_attention:
            return self._rate(case, self._flash_attention[case])
        rate, self._flash_attention[case] = max((self._rate(case, setting), setting) for setting in ("on", "off"))
        return rate

    def start(self) -> Start:
        began = time.perf_counter()
        result = _result(output_of(self._bench("-p", SHORT, "-n", 0, "--no-warmup")))
        answered = time.perf_counter() - began
        peak = peak_bytes(self._bench("-p", LONG, "-n", 0, "--no-warmup"))
        return Start(answered - result["avg_ns"] / 1e9, answered, peak)

    def divergence(self, truth: Truth) -> float:
        with tempfile.TemporaryDirectory() as folder:
            truth.write_for_llama_cpp(base := Path(folder, "truth"))
            options = ("-c", LENGTH, "--kl-divergence-base", base, "--kl-divergence")
            report = output_of((self._programs / "llama-perplexity", *self._common, *options))
        return float(re.findall(r"Mean\s+KLD:\s+(\S+)", report)[0])

    def _rate(self, case: Case, flash_attention: str) -> float:
        if case.rows == 1:
            lengths: tuple[object, ...] = ("-p", 0, "-d", case.prompt) if case.steps else ("-p", case.prompt)
            return _result(output_of(self._bench(*lengths, "-n", case.steps, "-fa", flash_attention)))["avg_ts"]
        lengths = ("-npp", case.prompt, "-ntg", case.steps, "-npl", case.rows, "-c", 256 * case.rows)
        options = ("-fa", flash_attention, "--output-format", "jsonl")
        command = (self._programs / "llama-batched-bench", *self._common, *lengths, *options)
        return _result(output_of(command))["speed_tg"]

    def _bench(self, *options: object) -> tuple[object, ...]:
        return (self._programs / "llama-bench", *self._common, "-r", 1, "-o", "jsonl", *options)


def _result(output: str) -> dict[str, float]:
    result: dict[str, float] = json.loads(re.findall(r'\{".*\}', output)[0])
    return result
