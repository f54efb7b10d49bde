"""transformers in bfloat16 with its default kernels, in a bare loop without the overhead of `generate`."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.cpu.divergence import Truth
from benchmarks.cpu.side import DECODE, Case


class Transformers:
    name = "transformers bf16"

    def __init__(self, checkpoint: Path) -> None:
        self._model: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
        self.size = int(self._model.get_memory_footprint())

    @torch.inference_mode()
    def rate(self, case: Case) -> float | None:
        if case.steps and case != DECODE:
            return None  # they would take longer than all the rest together
        start = time.perf_counter()
        output = self._model(torch.tensor(case.prompts(self._model.config.vocab_size)), logits_to_keep=1)
        if case.steps:
            start = time.perf_counter()
        for _ in range(case.steps):
            output = self._model(output.logits.argmax(-1), cache=output.cache)
        return (case.steps or case.prompt) / (time.perf_counter() - start)

    def start(self) -> None:
        return None

    @torch.inference_mode()
    def divergence(self, truth: Truth) -> float:
        return truth.divergence(lambda tokens: self._model(torch.tensor([tokens])).logits[0].float().numpy())
