"""KL from transformers in float32, on the positions and by the formula of llama.cpp's llama-perplexity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from moeforge.export.checkpoint import Checkpoint
from moeforge.gates.reference import Reference
from moeforge.runtime.backend import Floats
from moeforge.runtime.tokenizer import Tokenizer

LENGTH, PASSAGES = 512, 8
SCORED = slice(LENGTH // 2, LENGTH - 1)
LEAST_LOG_PROBABILITY = -16.0


@dataclass(frozen=True)
class Truth:
    passages: list[list[int]]
    log_probabilities: Floats  # [passages, scored positions, vocabulary]

    def divergence(self, logits_of: Callable[[Sequence[int]], Floats]) -> float:
        theirs = np.stack([_normalised(torch.from_numpy(logits_of(tokens)[SCORED])) for tokens in self.passages])
        terms = np.exp(self.log_probabilities) * (self.log_probabilities - theirs)
        return float(terms.sum(-1, where=self.log_probabilities > LEAST_LOG_PROBABILITY).mean())

    def write_for_llama_cpp(self, file: Path) -> None:
        """As `--kl-divergence-base` reads it: each position has a scale, a least value, and 16-bit steps above that."""
        vocabulary = self.log_probabilities.shape[-1]
        rows = self.log_probabilities.reshape(-1, vocabulary)
        least = rows.max(1, keepdims=True) + LEAST_LOG_PROBABILITY
        scale = np.full_like(least, -LEAST_LOG_PROBABILITY / 65535)
        steps = np.rint((rows - least).clip(0) / scale).astype(np.uint16)
        with file.open("wb") as stream:
            stream.write(b"_logits_")
            np.array([LENGTH, vocabulary, len(self.passages), *np.ravel(self.passages)], np.int32).tofile(stream)
            heads = np.hstack([scale, least]).view(np.uint16)
            np.hstack([heads, np.pad(steps, ((0, 0), (0, vocabulary % 2)))]).tofile(stream)


@torch.no_grad()
def find_truth(checkpoint: Checkpoint, tokenizer: Tokenizer, text: str) -> Truth:
    start, tokens = tokenizer.encode(""), tokenizer.encode(text, add_special_tokens=False)
    each = LENGTH - len(start)
    passages = [start + tokens[at : at + each] for at in range(0, len(tokens) - each + 1, each)][:PASSAGES]
    if not passages:
        raise SystemExit(f"The text has {len(tokens)} tokens, and KL is measured on {LENGTH} at a time.")
    reference = Reference(checkpoint, passages)
    residual = reference.embed()
    for _, run in reference.layers():
        residual, _ = run(residual)
    return Truth(passages, np.stack([_normalised(reference.logits(part[SCORED])) for part in residual.split(LENGTH)]))


def _normalised(logits: torch.Tensor) -> Floats:
    return logits.float().log_softmax(-1).cpu().numpy()
