"""Is the engine right up to the end of its context? One long sequence is held against the twin, within a time limit."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from moeforge.export.spec import DecoderSpec
from moeforge.gates.arithmetic import DRAWS, check_arithmetic, is_near_miss
from moeforge.gates.equalization import rescale
from moeforge.gates.measure import Subject
from moeforge.gates.passages import Passage
from moeforge.gates.reference import Reference
from moeforge.gates.report import Check, skipped
from moeforge.gates.rounded_weights import adopt_weights
from moeforge.gates.twins import Twins
from moeforge.runtime.backend import Floats
from moeforge.runtime.host import free_memory
from moeforge.runtime.progress import Advance, Progress
from moeforge.runtime.scoring import Scoring
from moeforge.runtime.trials import read_far

DECODED = 4  # tokens at the end of each chunk
ENGINE_SECONDS = 60  # to read the long prompt
REFERENCE_SECONDS = 30  # after which no further layer is begun; a fault of position shows in the first
MOST_POSITIONS = 32768  # the reference's attention takes time that grows with the square of this


@dataclass(frozen=True)
class LongSequence:
    tokens: list[int]
    evidence: dict[str, Floats]  # the engine's probes and router logits at every position


def read_long_sequence(subject: Subject, text: Sequence[int]) -> LongSequence:
    """Leaves it in the engine's cache."""

    def scoring(tokens: list[int]) -> Scoring:
        return Scoring(tokens, max(1, len(tokens) - DECODED), first_logits=len(tokens), reuse_prefix=True)

    reach = _furthest_position(subject.checkpoint.architecture.spec, subject.engine.context)
    readings = read_far(subject.engine, text, reach, ENGINE_SECONDS, scoring)
    tokens, last = readings[-1].tokens, readings[-1].outputs
    evidence = {name: np.empty((len(tokens), last[name].shape[1]), np.float32) for name in last.keys() - {"logits"}}
    for reading, name in itertools.product(readings, evidence):
        evidence[name][reading.reused : reading.cached] = reading.outputs[name]
    return LongSequence(tokens, evidence)


def _furthest_position(spec: DecoderSpec, context: int) -> int:
    """The longest sequence that the reference can take here."""
    widths = [max(spec.hidden, layer.mlp.width) for layer in spec.layers]
    mask_bytes = 8 if any(layer.window for layer in spec.layers) else 0  # for each pair of positions
    reach = min(context, MOST_POSITIONS)
    while reach > 1024 and reach * (48 * max(widths) + mask_bytes * reach) > free_memory() // 2:
        reach //= 2
    return reach


def check_context(subject: Subject, long: LongSequence, covered: int, progress: Progress) -> Check:
    """`covered` is the length of the longest passage, which the arithmetic check has judged already."""
    context, reach = subject.engine.context, max(covered, len(long.tokens))
    detail = f"The engine is right up to position {reach}"
    if reach > covered:
        check, layers = _check(subject, long, progress)
        if not check.passed:
            return replace(check, name="context")
        if layers < (every := subject.engine.bundle.manifest.dimensions.layers):
            detail += f" in the first {layers} of {every} layers, as many as the reference ran in {REFERENCE_SECONDS} s"
    if reach < context:
        limits = f"{ENGINE_SECONDS} s of prefill, the free memory and {MOST_POSITIONS} tokens"
        return skipped("context", f"positions {reach} to {context} lie beyond the limits of {limits}. {detail}.")
    return Check("context", True, f"{detail}.")


def _check(subject: Subject, long: LongSequence, progress: Progress) -> tuple[Check, int]:
    """Also returns the number of layers that it compared."""
    spec, deadline = subject.checkpoint.architecture.spec, time.monotonic() + REFERENCE_SECONDS
    passages = [Passage("the long sequence", long.tokens, max(1, len(long.tokens) - DECODED))]

    def is_late(layers: int) -> bool:
        return time.monotonic() > deadline and set(spec.layers[:layers]) == set(spec.layers)  # one of each kind

    error, noise = _follow(subject, long, 1, is_late, progress("Checking far positions"))
    compared = error.shape[1] // 2
    if is_near_miss(error, noise, passages):
        error, noise = _follow(
            subject, long, DRAWS, lambda layers: layers == compared, progress("Measuring the noise again")
        )
    return check_arithmetic(error, noise, passages, spec), compared


@torch.no_grad()
def _follow(
    subject: Subject, long: LongSequence, draws: int, are_enough: Callable[[int], bool], advance: Advance
) -> tuple[Floats, Floats]:
    """The error and the noise at each site, until so many layers `are_enough`."""
    spec = subject.checkpoint.architecture.spec
    reference = Reference(subject.checkpoint, [long.tokens])
    adopt_weights([each for each in reference.outer_matrices() if "embed" in each[0]], subject.weights)
    twins = Twins(reference.embed(), long.evidence, spec, subject.arithmetic, draws)
    for index, (layer, run) in enumerate(reference.layers()):
        parameters = list(layer.named_parameters(f"layers.{index}"))
        rescale(parameters, subject.equalization, spec.head_size)
        adopt_weights(parameters, subject.weights)
        twins.pass_through(run)
        advance(index + 1, len(spec.layers))
        if are_enough(index + 1):
            break
    columns = twins.columns()
    return columns["error"].cpu().numpy(), columns["noise"].cpu().numpy()
