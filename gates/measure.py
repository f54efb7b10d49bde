"""Runs an engine and three references over the same passages, and keeps a few numbers for each position.

source   transformers' model, untouched
twin     the same with the bundle's rounded weights and the engine's routing: what the engine should give
noisy    the twin with its arithmetic rounded like the engine's: how far a right engine may be from the twin
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moeforge.engines.unpack import StoredWeight
from moeforge.export.checkpoint import Checkpoint
from moeforge.export.spec import DecoderSpec, SparseSpec
from moeforge.gates.imitation import Imitation
from moeforge.gates.passages import Passage
from moeforge.gates.reference import Reference
from moeforge.gates.reference_cache import ReferenceCache
from moeforge.gates.rounded_weights import WeightError, adopt_weights
from moeforge.runtime import Engine
from moeforge.runtime.backend import Floats, Integers
from moeforge.runtime.progress import Advance, Progress
from moeforge.runtime.scoring import Scoring

LOGIT_ROWS = 128  # positions whose logits are compared at once
NO_TOKEN = -1  # follows the end of a passage

Columns = dict[str, Tensor]


@dataclass(frozen=True)
class Subject:
    """An engine under test, and what to hold it against."""

    engine: Engine
    weights: Mapping[str, StoredWeight]
    arithmetic: str  # a key of imitation.ARITHMETIC
    checkpoint: Checkpoint
    cache: ReferenceCache


@dataclass(frozen=True)
class Measurements:
    """Each array's first axis is the position. A site is an attention or an MLP, in order, and last the head."""

    error: Floats  # [N, sites]: engine against twin, relative to the twin's size
    noise: Floats  # [N, sites]: noisy against twin
    chosen: Integers  # [N, sparse layers, K]
    flip_margin: Floats  # [N, sparse layers]: by how much the twin prefers an expert that the engine left out
    router_noise: Floats  # [N, sparse layers]: the largest change in a router logit, noisy against twin
    kl: Floats  # of the engine from the source
    source_token: Integers  # the likeliest next token
    engine_token: Integers
    source_loss: Floats  # -log p of the text's next token; 0 at the end of a passage
    engine_loss: Floats

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@torch.no_grad()
def measure(
    subject: Subject, passages: Sequence[Passage], last: bool, progress: Progress
) -> tuple[Measurements, list[WeightError]]:
    """After the `last` passages the engine is closed, so that the reference can have its memory."""
    seen = _run_engine(subject.engine, passages, progress("Running the engine"))
    if last:
        subject.engine.close()
    tokens = [passage.tokens for passage in passages]
    reference = Reference(subject.checkpoint, tokens)
    seen = {name: tensor.to(reference.device) for name, tensor in seen.items()}

    cached = subject.cache.load(tokens)
    source = reference.embed() if cached is None else cached.to(reference.device)
    source_head = reference.model.lm_head.weight.clone()
    weight_errors = adopt_weights(reference.outer_matrices(), subject.weights)
    twin = noisy = reference.embed()

    # Each layer is loaded once: the source passes through it, and then its weights become the bundle's.
    advance = progress("Running the reference")
    routers = _router_logits(subject.checkpoint.architecture.spec, seen)
    probes = seen["probes"].view(len(twin), len(routers), 2, -1)
    by_layer: list[Columns] = []
    for index, (layer, run) in enumerate(reference.layers()):
        if cached is None:
            source, _ = run(source)
        weight_errors += adopt_weights(layer.named_parameters(f"layers.{index}"), subject.weights)
        with Imitation("exact", routers[index]) as exact:
            twin, twin_probes = run(twin)
        with Imitation(subject.arithmetic, routers[index]) as rounded:
            noisy, noisy_probes = run(noisy)
        by_layer.append(_distances(probes[:, index], twin_probes, noisy_probes) | _routing(exact, rounded))
        advance(index + 1, len(routers))
    if cached is None:
        subject.cache.save(tokens, source)

    advance = progress("Comparing logits")
    targets = torch.tensor([token for passage in tokens for token in (*passage[1:], NO_TOKEN)], device=reference.device)
    at_head: list[Columns] = []
    by_position: list[Columns] = []
    for start in range(0, len(targets), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        logits, twin_logits = seen["logits"][rows], reference.logits(twin[rows])
        with Imitation(subject.arithmetic):
            noisy_logits = reference.logits(noisy[rows])
        at_head.append(_distances(*(each.unsqueeze(1) for each in (logits, twin_logits, noisy_logits))))
        by_position.append(_quality(logits, reference.logits(source[rows], source_head), targets[rows]))
        advance(start + len(logits), len(targets))

    no_routing = dict.fromkeys(("chosen", "flip_margin", "router_noise"), torch.empty(len(targets), 0))
    columns = no_routing | _joined([*by_layer, _joined(at_head, 0)], 1) | _joined(by_position, 0)
    return Measurements(**{name: column.cpu().numpy() for name, column in columns.items()}), weight_errors


def _run_engine(engine: Engine, passages: Sequence[Passage], advance: Advance) -> Columns:
    """Through the engine's own scheduler, so that batching and the moving of rows are tested too."""
    scorings = [Scoring(passage.tokens, passage.prefilled) for passage in passages]
    for _ in engine.run(scorings):
        advance(sum(scoring.cached for scoring in scorings), sum(len(passage.tokens) for passage in passages))
    return _joined([{name: torch.from_numpy(array) for name, array in s.outputs.items()} for s in scorings], 0)


def _router_logits(spec: DecoderSpec, seen: Columns) -> list[Tensor | None]:
    """The engine's for each layer, [N, E]."""
    sparse = iter(seen["router_logits"].chunk(len(spec.sparse_layers), dim=1) if spec.sparse_layers else ())
    return [next(sparse) if isinstance(layer.mlp, SparseSpec) else None for layer in spec.layers]


def _distances(engine: Tensor, twin: Tensor, noisy: Tensor) -> Columns:
    """[N, sites, width] each -> [N, sites]."""
    size = twin.norm(dim=-1).clamp(min=torch.finfo(twin.dtype).tiny)
    return {"error": (engine - twin).norm(dim=-1) / size, "noise": (noisy - twin).norm(dim=-1) / size}


def _routing(exact: Imitation, rounded: Imitation) -> Columns:
    chosen, logits = exact.chosen, exact.router_logits
    if chosen is None:
        return {}
    assert logits is not None
    assert rounded.router_logits is not None
    best_left_out = logits.scatter(1, chosen, -torch.inf).amax(1, keepdim=True)
    return {
        "chosen": chosen.unsqueeze(1),
        "flip_margin": best_left_out - logits.gather(1, chosen).amin(1, keepdim=True),
        "router_noise": (rounded.router_logits - logits).abs().amax(1, keepdim=True),
    }


def _quality(engine_logits: Tensor, source_logits: Tensor, targets: Tensor) -> Columns:
    # In float64, since a float32 engine's divergence is below float32's own rounding.
    engine, source = engine_logits.double().log_softmax(-1), source_logits.double().log_softmax(-1)
    loss = functools.partial(torch.nn.functional.nll_loss, target=targets, ignore_index=NO_TOKEN, reduction="none")
    return {
        "kl": (source.exp() * (source - engine)).sum(-1).clamp(min=0).float(),
        "source_token": source_logits.argmax(-1),
        "engine_token": engine_logits.argmax(-1),
        "source_loss": loss(source).float(),
        "engine_loss": loss(engine).float(),
    }


def _joined(parts: Sequence[Columns], axis: int) -> Columns:
    names = {name for part in parts for name in part}
    return {name: torch.cat([part[name] for part in parts if name in part], axis) for name in names}
