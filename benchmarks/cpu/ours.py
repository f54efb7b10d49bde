"""moeforge through `Engine`, with sampling and detokenising included."""

import json
import sys
import time
from pathlib import Path

from benchmarks.cpu.divergence import Truth
from benchmarks.cpu.side import LONG, SHORT, Case, Start, output_of, peak_bytes
from moeforge.runtime import Engine
from moeforge.runtime.engine import Settings
from moeforge.runtime.throughput import decode_rate, prefill_rate
from moeforge.runtime.weight_file import map_weights

WARM_UP = Case("", prompt=64, steps=0)
NEW_PROCESS = """
import sys, time
from moeforge.runtime import Engine
engine = Engine.load(sys.argv[1], threads=int(sys.argv[2]), max_batch=1)
loaded = time.time()
engine.generate([range(int(sys.argv[3]))], max_new_tokens=1)
print([loaded, time.time()])
"""


class Ours:
    def __init__(self, bundle: Path, threads: int) -> None:
        self.engine = Engine.load(bundle, threads=threads)
        self.name = f"moeforge {self.engine.bundle.manifest.recipe.precision}"
        self.size = self.engine.bundle.size
        self._new_process = (sys.executable, "-c", NEW_PROCESS, bundle, threads)

    def rate(self, case: Case) -> float | None:
        if case.prompt + case.steps > self.engine.context or case.rows > self.engine.rows:
            return None
        vocabulary = self.engine.bundle.manifest.dimensions.vocabulary
        prefill_rate(self.engine, WARM_UP.prompts(vocabulary)[0])  # as llama-bench does before each of its runs
        prompts = case.prompts(vocabulary)
        settings = Settings(temperature=1.0, top_p=0.95) if case.sampled else Settings()
        if case.steps:
            return decode_rate(self.engine, prompts, case.steps, **settings)
        return prefill_rate(self.engine, prompts[0])

    def start(self) -> Start:
        began = time.time()
        loaded, answered = json.loads(output_of((*self._new_process, SHORT)))
        return Start(loaded - began, answered - began, peak_bytes((*self._new_process, min(LONG, self.engine.context))))

    def divergence(self, truth: Truth) -> float:
        return truth.divergence(self.engine.logits)

    def bytes_per_token(self) -> float:
        """Of the matrices that one step of decode reads."""
        size, weights = self.engine.bundle.manifest.dimensions, map_weights(self.engine.bundle.folder)
        tied = not any(name.startswith("lm_head") for name in weights)
        read = [name for name in weights if name not in ("cos", "sin") and (tied or "embed_tokens" not in name)]
        chosen = size.top_k / (size.experts or 1)
        return sum(weights[name].data.nbytes * (chosen if ".experts." in name else 1) for name in read)
