"""Runs an engine and four references over the same passages, and keeps a few numbers for each position.

source        transformers' model, untouched
plain         the same, rounded plainly to the bundle's formats and arithmetic: what this precision costs by itself
twin, noisy   see twins.py
"""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moeforge.engines.unpack import StoredWeight
from moeforge.export.checkpoint import Checkpoint
from moeforge.gates.arithmetic import DRAWS, is_near_miss
from moeforge.gates.equalization import Equalization, rescale
from moeforge.gates.imitation import Imitation
from moeforge.gates.passages import NO_TOKEN, Passage
from moeforge.gates.recording import LogitFile, record
from moeforge.gates.reference import Reference
from moeforge.gates.reference_cache import ReferenceCache
from moeforge.gates.rounded_weights import WeightError, adopt_weights, compare_and_round
from moeforge.gates.twins import Columns, Twins, distances
from moeforge.runtime import Engine
from moeforge.runtime.backend import Floats, Integers
from moeforge.runtime.progress import Progress

HEAD_ROWS = (64, 512)  # the least and the most positions whose logits are computed at once
HEAD_ELEMENTS = 1 << 22
WIDE_ELEMENTS = 1 << 19  # logits that are held in float64 at once


@dataclass(frozen=True)
class Subject:
    """An engine under test, and what to hold it against."""

    engine: Engine
    weights: Mapping[str, StoredWeight]
    equalization: Equalization
    arithmetic: str  # a key of imitation.ARITHMETIC
    checkpoint: Checkpoint
    cache: ReferenceCache
    scratch: Path | None  # a folder on a disk; None for the system's temporary one


@dataclass(frozen=True)
class Measurements:
    """Each array's first axis is the position. A site is an attention or an MLP, in order, and last the head."""

    error: Floats  # [N, sites]: engine against twin, relative to the twin's size
    noise: Floats  # [N, sites]: noisy against twin
    logit_noise: Floats  # the same at the head, relative to the spread of the twin's logits
    chosen: Integers  # [N, sparse layers, K]
    flip_margin: Floats  # [N, sparse layers]: by how much the twin prefers an expert that the engine left out
    router_noise: Floats  # [N, sparse layers]: the largest change in a router logit, noisy against twin
    kl: Floats  # of the engine from the source
    plain_kl: Floats  # of the plainly rounded model from the source
    source_token: Integers  # the likeliest next token
    engine_token: Integers
    source_loss: Floats  # -log p of the text's next token; 0 at the end of a text
    engine_loss: Floats
    source_entropy: Floats

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@torch.no_grad()
def measure(
    subject: Subject, passages: Sequence[Passage], last: bool, progress: Progress
) -> tuple[Measurements, list[WeightError]]:
    """After the `last` passages the engine is closed, so that the reference can have its memory."""
    with tempfile.TemporaryFile(dir=subject.scratch) as file:
        logits = LogitFile(file, subject.checkpoint.architecture.spec.vocabulary)
        evidence = record(subject.engine, passages, logits, progress("Running the engine"))
        if last:
            subject.engine.close()
        measured, weight_errors = _compare(subject, passages, evidence, logits, 1, progress)
        if is_near_miss(measured.error, measured.noise, passages):
            return _compare(subject, passages, evidence, logits, DRAWS, progress)
        return measured, weight_errors


def _compare(
    subject: Subject,
    passages: Sequence[Passage],
    evidence: Mapping[str, Floats],
    logits: LogitFile,
    draws: int,
    progress: Progress,
) -> tuple[Measurements, list[WeightError]]:
    spec, tokens = subject.checkpoint.architecture.spec, [passage.tokens for passage in passages]
    reference = Reference(subject.checkpoint, tokens)
    cached = subject.cache.load(tokens)
    source = reference.embed() if cached is None else cached.to(reference.device)
    rescale(reference.outer_matrices(), subject.equalization, spec.head_size)
    source_head = reference.model.lm_head.weight.clone()
    weight_errors = compare_and_round(reference.outer_matrices(), subject.weights)
    plain, plain_head = reference.embed(), None
    if not all(error.plainly_rounded for error in weight_errors):
        plain_head = reference.model.lm_head.weight.clone()
        adopt_weights(reference.outer_matrices(), subject.weights)
    twins = Twins(reference.embed(), evidence, spec, subject.arithmetic, draws)

    # Each layer is loaded once. Its weights are first the source's, then plainly rounded, and then the bundle's.
    advance = progress("Running the reference")
    for index, (layer, run) in enumerate(reference.layers()):
        if cached is None:
            source, _ = run(source)
        parameters = list(layer.named_parameters(f"layers.{index}"))
        rescale(parameters, subject.equalization, spec.head_size)
        weight_errors += (errors := compare_and_round(parameters, subject.weights))
        with Imitation(subject.arithmetic):
            plain, _ = run(plain)
        if not all(error.plainly_rounded for error in errors):
            adopt_weights(parameters, subject.weights)
        twins.pass_through(run)
        advance(index + 1, len(spec.layers))
    if cached is None:
        subject.cache.save(tokens, source)

    advance = progress("Comparing logits")
    targets = torch.tensor([token for passage in passages for token in passage.targets], device=reference.device)
    at_head: Columns = {}
    at_once = int(np.clip(HEAD_ELEMENTS // spec.vocabulary, *HEAD_ROWS))
    wide_rows = max(1, WIDE_ELEMENTS // spec.vocabulary)
    for start in range(0, len(targets), at_once):
        rows = slice(start, start + at_once)
        engine = torch.from_numpy(logits.read(start, len(targets[rows]))).to(reference.device)
        with Imitation(subject.arithmetic):
            plain_logits = reference.logits(plain[rows], plain_head)
            noisy = torch.stack([reference.logits(each[rows]) for each in twins.noisy], dim=1)
        exact = reference.logits(twins.twin[rows]), reference.logits(source[rows], source_head)
        at = start
        for piece in zip(
            *(each.split(wide_rows) for each in (engine, noisy, plain_logits, *exact, targets[rows])), strict=True
        ):
            # Into arrays that exist already: small results that stayed between these large ones would split the heap.
            for name, column in _at_head(*piece).items():
                if name not in at_head:
                    at_head[name] = column.new_empty(len(targets), *column.shape[1:])
                at_head[name][at : at + len(column)] = column
            at += wide_rows
        advance(start + len(engine), len(targets))

    no_routing = dict.fromkeys(("chosen", "flip_margin", "router_noise"), torch.empty(len(targets), 0))
    columns = no_routing | at_head | twins.columns(at_head)
    return Measurements(**{name: column.cpu().numpy() for name, column in columns.items()}), weight_errors


def _at_head(engine: Tensor, noisy: Tensor, plain: Tensor, twin: Tensor, source: Tensor, targets: Tensor) -> Columns:
    """Takes the logits of each, [n, V], and for `noisy` [n, draws, V]."""
    spread = twin.std(-1).clamp(min=torch.finfo(twin.dtype).tiny)
    columns = distances(engine.unsqueeze(1), twin.unsqueeze(1), noisy.transpose(0, 1).unsqueeze(2))
    return columns | {"logit_noise": (noisy[:, 0] - twin).std(-1) / spread} | _quality(engine, plain, source, targets)


def _quality(engine_logits: Tensor, plain_logits: Tensor, source_logits: Tensor, targets: Tensor) -> Columns:
    # In float64, since a float32 engine's divergence is below float32's own rounding.
    engine, plain, source = (each.double().log_softmax(-1) for each in (engine_logits, plain_logits, source_logits))
    probabilities = source.exp()
    entropy, to_engine, to_plain = (-torch.linalg.vecdot(probabilities, each) for each in (source, engine, plain))
    loss = functools.partial(torch.nn.functional.nll_loss, target=targets, ignore_index=NO_TOKEN, reduction="none")
    return {
        "kl": (to_engine - entropy).clamp(min=0).float(),
        "plain_kl": (to_plain - entropy).clamp(min=0).float(),
        "source_token": source_logits.argmax(-1),
        "engine_token": engine_logits.argmax(-1),
        "source_loss": loss(source).float(),
        "engine_loss": loss(engine).float(),
        "source_entropy": entropy.float(),
    }
