"""Generates as users do, and compares each token with the same engine's teacher-forced logits.

Generation takes other paths than the detailed steps that a reference can check: it computes only the last position's
logits, may choose tokens on the device, fills every row, and starts from another request's cache.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from moeforge.runtime.backend import Floats
from moeforge.runtime.engine import Engine
from moeforge.runtime.generation import Generation
from moeforge.runtime.request import Request
from moeforge.runtime.scoring import Scoring

# A trial runs twice: greedily, where a backend need return no logits at all, and with this many log-probabilities.
LOGPROBS = (20, None)
# The lengths of a prompt and of its completion. They differ, so that rows move and the batch passes through many sizes.
BATCH_SHAPES = ((5, 8), (9, 5), (1, 11), (13, 7), (3, 10), (7, 6), (11, 9))
OPENINGS = (21, 26, 33)  # the lengths of the prompts that others begin with
SHARED = 17  # tokens: enough to be reused, and no multiple of a block of the cache
NEW_TOKENS = 8
SCORING_ROWS = 4  # as in a gate
# Of one sequence's median error. After a near-tie in a router, two right runs may use different experts.
# Unrelated logits are over 1 apart.
LIMIT_AFTER_TIE = 0.5

Reading = TypeVar("Reading", bound=Request)


@dataclass(frozen=True)
class Trial:
    """One generated sequence."""

    case: str  # completes "Generating ..."
    errors: Floats  # for each new token, relative to the spread of its teacher-forced logits
    router_logits: Floats | None  # of the teacher-forced run, at each position that it computed


def try_batch(engine: Engine, text: Sequence[int], *, as_prefill: bool = False) -> list[Trial]:
    """Every row decodes at once, and more prompts wait for a row. `text` is any token ids to cut prompts from."""
    shapes = itertools.islice(itertools.cycle(BATCH_SHAPES), engine.rows + len(BATCH_SHAPES))
    prompts = [(_cut(text, 3 * length, min(length, engine.context - 1)), new) for length, new in shapes]
    generations = []
    for logprobs in LOGPROBS:
        generations += _generate(engine, prompts, logprobs, reuse_prefix=False)
    return _compare(engine, f"on {engine.rows} row{'s' * (engine.rows > 1)}", generations, as_prefill)


def try_reuse(engine: Engine, text: Sequence[int], *, as_prefill: bool = False) -> list[Trial]:
    """One prompt shares only the opening of a finished sequence, and another continues it, as a chat does."""
    generations = []
    for logprobs, length in itertools.product(LOGPROBS, OPENINGS):
        if length + 3 * NEW_TOKENS <= engine.context:
            (first,) = _generate(engine, [(_cut(text, length, length), NEW_TOKENS // 2)], logprobs)
            more = _cut(text, 2 if logprobs else 9, 5)
            prompts = [(first.tokens[:SHARED] + more, NEW_TOKENS), (first.tokens + more, NEW_TOKENS)]
            generations += _generate(engine, prompts, logprobs)
    return _compare(engine, "after a reused prefix", generations, as_prefill)


def read_far(
    engine: Engine, text: Sequence[int], reach: int, seconds: float, request_for: Callable[[list[int]], Reading]
) -> list[Reading]:
    """Fills a row of the cache up to position `reach`, or as far as it gets in that many seconds.

    There is one request for each chunk, which starts from the cache of the one before.
    """
    tokens, deadline, chunk = _cut(text, 0, reach), time.monotonic() + seconds, engine.bundle.manifest.plan.chunk
    readings = []
    for end in range(chunk, reach + chunk, chunk):
        readings.append(request_for(tokens[:end]))
        for _ in engine.run(readings[-1:]):
            pass
        if time.monotonic() > deadline:
            break
    return readings


def try_far(engine: Engine, read: Sequence[int], *, as_prefill: bool = False) -> list[Trial]:
    """Generates up to the end of what `read_far` has left in the cache. Each prompt ends in a few tokens of its own."""
    new, own = min(2 * NEW_TOKENS, len(read) // 2), min(SHARED, len(read) // 4)
    trials = []
    for turn, logprobs in enumerate(LOGPROBS):
        prompt = [*read[: len(read) - new - own + 1], *_cut(read, turn, own)]
        generations = _generate(engine, [(prompt, new)], logprobs)
        if is_long := len(read) > 4 * (new + own):
            # Takes over that row and cuts it short, so that the teacher-forced run computes the same tokens again.
            _generate(engine, [(prompt[:-own], 1)], None)
        trials += _compare(engine, f"up to position {len(read)}", generations, as_prefill, reuse_prefix=is_long)
    return trials


def typical_errors(trials: Sequence[Trial]) -> dict[str, float]:
    """Medians, since rounding tips a router at a few positions, and a fault reaches most. NaN stays NaN."""
    errors: dict[str, list[float]] = defaultdict(list)
    for trial in trials:
        errors[trial.case] += trial.errors.tolist()
        errors[f"the first token {trial.case}"].append(trial.errors[0])  # which comes from prefill
    return {case: float(np.median(each)) for case, each in errors.items() if len(each) > 1}


def _cut(text: Sequence[int], start: int, length: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(text), start, start + length))


def _generate(
    engine: Engine, prompts: Sequence[tuple[list[int], int]], logprobs: int | None, reuse_prefix: bool = True
) -> list[Generation]:
    generations = [
        engine.prepare(prompt, max_new_tokens=new, ignore_eos=True, logprobs=logprobs, reuse_prefix=reuse_prefix)
        for prompt, new in prompts
    ]
    for _ in engine.run(generations):
        pass
    return generations


def _compare(
    engine: Engine, case: str, generations: Sequence[Generation], as_prefill: bool, reuse_prefix: bool = False
) -> list[Trial]:
    """`as_prefill` forces the new tokens through prefill, which holds the decode kernels against other ones."""
    alike: dict[tuple[tuple[int, ...], int], list[Generation]] = defaultdict(list)
    for generation in generations:
        alike[tuple(generation.tokens[:-1]), generation.prompt_length].append(generation)
    trials, sequences = [], list(alike)
    for start in range(0, len(sequences), SCORING_ROWS):
        scorings = {
            (tokens, given): Scoring(tokens, len(tokens) if as_prefill else given, given - 1, reuse_prefix)
            for tokens, given in sequences[start : start + SCORING_ROWS]
        }
        for _ in engine.run(list(scorings.values())):
            pass
        for sequence, scoring in scorings.items():
            logits, routers = scoring.outputs["logits"], scoring.outputs.get("router_logits")
            for generation in alike[sequence]:
                mode = "with log-probabilities" if generation.logprobs else "greedily"
                trials.append(Trial(f"{case}, {mode}", _errors(generation, logits), routers))
    return trials


def _errors(generation: Generation, logits: Floats) -> Floats:
    """By how much each chosen token trails the likeliest, or by how much the log-probabilities differ."""
    logits = logits - logits.max(-1, keepdims=True)
    errors = -logits[np.arange(len(logits)), generation.tokens[generation.prompt_length :]]
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    for at, score in enumerate(generation.scores):
        differences = score.top_logprobs - logprobs[at, score.top_tokens]
        errors[at] = np.maximum(errors[at], np.sqrt(np.square(differences).mean()))
    relative: Floats = errors / np.maximum(logits.std(-1), np.finfo(np.float32).tiny)
    return relative
