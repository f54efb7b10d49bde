"""The token sequences that calibration runs: the user's text, or the model's own."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from moeforge.engines.builders import lower_for_target
from moeforge.engines.job import Job
from moeforge.engines.targets import TARGETS
from moeforge.gates.passages import encode_leniently
from moeforge.gates.texts import Text, packaged_texts
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.traced import Traced, describe
from moeforge.runtime import Engine
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.manifest import Dimensions, Plan, Recipe
from moeforge.runtime.progress import Advance, Progress
from moeforge.runtime.tokenizer import Tokenizer, load_tokenizer

DRAFT_ROWS = 32
OWN_LENGTH = 256
LONGEST = 640
AGAINST_LOOPS = 0.1  # a frequency penalty: small models repeat themselves


def calibration_passages(
    traced: Traced, recipe: Recipe, texts: Sequence[Text] | None, scratch: Path, progress: Progress
) -> list[list[int]]:
    """A draft of the bundle supplies the tokenizer and, if the model is to write, plainly rounded weights."""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        job = Job(Path(folder), TARGETS["cpu"], "int4", traced.dimensions, DRAFT_ROWS, progress)
        plan = Plan("none", 0, "") if texts else lower_for_target(traced.model.clone(), job)
        draft = Bundle(job.folder, describe(traced, recipe, plan, job.folder, {}))
        if texts:
            return _given_passages(load_tokenizer(draft), traced.dimensions, texts)
        engine = Engine(draft, load_backend(draft, DRAFT_ROWS, torch.get_num_threads()))
        return _own_passages(engine, traced.checkpoint.architecture.spec.hidden, progress("Writing calibration text"))


def _given_passages(tokenizer: Tokenizer | None, size: Dimensions, texts: Sequence[Text]) -> list[list[int]]:
    if tokenizer is None:
        raise PipelineError("The model has no tokenizer, so it cannot read a text. Leave out --calibration-text.")
    if passages := [tokens[: min(LONGEST, size.context)] for tokens in _encoded(tokenizer, size, texts) if tokens]:
        return passages
    raise PipelineError("The model's tokenizer finds no tokens in the calibration text.")


def _own_passages(engine: Engine, hidden: int, advance: Advance) -> list[list[int]]:
    """Samples a continuation of each opening. A narrow model has less to learn, and needs fewer tokens."""
    openings, size = packaged_texts(__package__, "openings"), engine.bundle.manifest.dimensions
    encoded = _encoded(engine.tokenizer, size, openings) if engine.tokenizer else [[] for _ in openings]
    length = min(OWN_LENGTH, hidden // 2, engine.context)
    any_tokens = np.random.default_rng(0).integers(size.vocabulary, size=(len(encoded), 1))
    prompts = [tokens[:length] or other.tolist() for tokens, other in zip(encoded, any_tokens, strict=True)]
    generations = [
        engine.prepare(
            prompt,
            max_new_tokens=length - len(prompt),
            temperature=1.0,
            frequency_penalty=AGAINST_LOOPS,
            seed=seed,
            ignore_eos=True,
        )
        for seed, prompt in enumerate(prompts)
    ]
    for _ in engine.run(generations):
        advance(sum(len(generation.tokens) for generation in generations), length * len(generations))
    return [generation.tokens for generation in generations]


def _encoded(tokenizer: Tokenizer, size: Dimensions, texts: Sequence[Text]) -> list[list[int]]:
    """Without any tokens that the tokenizer knows and the model does not."""
    return [[token for token in encode_leniently(text, tokenizer) if token < size.vocabulary] for text in texts]
