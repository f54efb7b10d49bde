"""Holds an engine against its reference, and reports."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from moeforge.export.tokenizer import load_tokenizer
from moeforge.gates.budget import Budget
from moeforge.gates.correctness import check_arithmetic, check_routing, check_weights, sparse_layer_numbers
from moeforge.gates.errors import GateInputError
from moeforge.gates.measure import Measurements, Subject, measure
from moeforge.gates.overlap import expect_unseen
from moeforge.gates.passages import Passage, choose_passages, groups
from moeforge.gates.quality import check_baseline, check_quality, summarize
from moeforge.gates.report import LayerRouting, Report, Span, WorstToken
from moeforge.gates.texts import Text, probe_texts
from moeforge.gates.tokenizer_check import check_tokenizer
from moeforge.runtime.progress import Progress

ROWS = 4  # fewer than the passages, so that rows are used again
GROUP_POSITIONS = 3072  # a long text is measured in groups, so that memory does not grow with it
WORST_TOKENS = 10
CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class Criteria:
    budget: Budget
    texts: Sequence[Text] | None = None  # the built-in probe if None
    baseline: Report | None = None


def run_gate(subject: Subject, criteria: Criteria, engine_ran: bool, progress: Progress) -> Report:
    """Closes the engine. `engine_ran` is false if it only rehearses a GPU engine's graph, which is slow."""
    manifest = subject.engine.bundle.manifest
    architecture = subject.checkpoint.architecture
    spec = architecture.spec
    _expect_comparable(subject)
    expect_unseen(criteria.texts or (), subject.engine.bundle.folder)
    passages = choose_passages(subject.engine, spec, criteria.texts, brief=not engine_ran)
    input_hash = xxhash.xxh3_128_hexdigest(json.dumps([passage.tokens for passage in passages]).encode())
    if criteria.baseline and criteria.baseline.input_hash != input_hash:
        raise GateInputError(
            "The baseline was measured on other tokens, so the two cannot be paired. "
            "Use the same --text, tokenizer, context and kind of target, or record a new baseline."
        )

    results = [
        measure(subject, group, group[-1] is passages[-1], progress) for group in groups(passages, GROUP_POSITIONS)
    ]
    measured = Measurements.joined([measurements for measurements, _ in results])
    quality = summarize(measured, passages)

    checks = [check_weights(results[0][1]), check_arithmetic(measured, passages, spec)]
    if spec.sparse_layers:
        checks.append(check_routing(measured, spec))
    if (tokenizer := load_tokenizer(subject.checkpoint.folder, architecture.config)) is not None:
        checks.append(check_tokenizer(subject.engine.tokenizer, tokenizer, [*probe_texts(), *(criteria.texts or ())]))
    checks.append(check_quality(quality, criteria.budget, spec.vocabulary, len(measured.kl)))
    if criteria.baseline:
        checks.append(check_baseline(measured.kl, criteria.baseline.kl))

    return Report(
        model=manifest.origin.name,
        target=manifest.recipe.target,
        precision=manifest.recipe.precision,
        engine_ran=engine_ran,
        checks=checks,
        quality=quality,
        input_hash=input_hash,
        passages=[Span(passage.name, len(passage.tokens), passage.prefilled) for passage in passages],
        kl=measured.kl.tolist(),
        routing=[
            LayerRouting(
                layer,
                agreement=float((measured.flip_margin[:, column] <= 0).mean()),
                load=np.bincount(measured.chosen[:, column].ravel(), minlength=manifest.dimensions.experts).tolist(),
            )
            for column, layer in enumerate(sparse_layer_numbers(spec))
        ],
        worst_tokens=_worst_tokens(subject, measured, passages),
    )


def _expect_comparable(subject: Subject) -> None:
    size, spec = subject.engine.bundle.manifest.dimensions, subject.checkpoint.architecture.spec
    pairs = {
        "layers": (size.layers, len(spec.layers)),
        "sparse layers": (size.sparse_layers, len(spec.sparse_layers)),
        "experts": (size.experts, max((mlp.experts for mlp in spec.sparse_layers), default=0)),
        "tokens in its vocabulary": (size.vocabulary, spec.vocabulary),
    }
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            raise GateInputError(
                f"The bundle has {ours} {name} and the reference has {theirs}. "
                "Give a reference of the architecture that the bundle was built from."
            )


def _worst_tokens(subject: Subject, measured: Measurements, passages: Sequence[Passage]) -> list[WorstToken]:
    def show(tokens: Sequence[int]) -> str:
        tokenizer = subject.engine.tokenizer
        return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else " ".join(map(str, tokens))

    places = [(passage, position) for passage in passages for position in range(len(passage.tokens))]
    worst = []
    for index in measured.kl.argsort()[::-1][:WORST_TOKENS]:  # NaN sorts as the largest
        passage, position = places[index]
        worst.append(
            WorstToken(
                passage.name,
                position,
                float(measured.kl[index]),
                context=show(passage.tokens[: position + 1][-CONTEXT_TOKENS:]),
                source_token=show([int(measured.source_token[index])]),
                engine_token=show([int(measured.engine_token[index])]),
            )
        )
    return worst
