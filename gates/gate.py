"""Holds an engine against its reference, and reports."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from moeforge.export.tokenizer import load_tokenizer
from moeforge.gates.arithmetic import check_arithmetic
from moeforge.gates.baseline import check_baseline, expect_pairable
from moeforge.gates.correctness import check_routing, check_weights, sparse_layer_numbers
from moeforge.gates.criteria import Criteria
from moeforge.gates.errors import GateInputError
from moeforge.gates.far_positions import LongSequence, check_context, read_long_sequence
from moeforge.gates.generation import check_generation
from moeforge.gates.measure import Measurements, Subject, measure
from moeforge.gates.overlap import expect_unseen
from moeforge.gates.passages import (
    RANDOM,
    Passage,
    choose_passages,
    groups,
    sample_sequences,
    scored_positions,
    with_samples,
)
from moeforge.gates.quality import allowed_ratio, check_quality, summarize
from moeforge.gates.report import Check, LayerRouting, Report, Span, WorstToken, skipped
from moeforge.gates.texts import probe_texts
from moeforge.gates.tokenizer_check import check_tokenizer
from moeforge.runtime import BundleError
from moeforge.runtime.progress import Progress
from moeforge.runtime.trials import Trial, try_batch, try_far, try_reuse

__all__ = ["Criteria", "run_gate"]

GROUP_POSITIONS = 3072  # a long text is measured in groups, so that memory does not grow with it
WORST_TOKENS = 10
CONTEXT_TOKENS = 16
NOT_RUN = (
    "the engine has not run on its GPU, so nothing is known of its kernels, its 16-bit arithmetic, generation or far "
    "positions. The other checks ran its graph on the CPU. Run `moeforge gate` on that GPU."
)


def run_gate(subject: Subject, criteria: Criteria, engine_ran: bool, progress: Progress) -> Report:
    """Closes the engine. `engine_ran` is false if it only rehearses a GPU engine's graph, which is slow."""
    manifest, spec = subject.engine.bundle.manifest, subject.checkpoint.architecture.spec
    _expect_comparable(subject)
    expect_unseen(criteria.texts or (), subject.engine.bundle.folder)
    passages = _passages(subject, criteria, engine_ran)
    scored = scored_positions(passages)
    input_hash = _hash([passage.tokens for passage in passages if not passage.sampled])
    scored_hash = _hash(np.concatenate([passage.targets for passage in passages])[scored].tolist())
    if criteria.baseline:
        expect_pairable(criteria.baseline, input_hash, scored_hash)

    generated = _generate(subject, passages, progress) if engine_ran else skipped("engine", NOT_RUN)
    results = [
        measure(subject, group, group[-1] is passages[-1], progress) for group in groups(passages, GROUP_POSITIONS)
    ]
    measured = Measurements.joined([measurements for measurements, _ in results])

    checks = [check_weights(results[0][1]), check_arithmetic(measured.error, measured.noise, passages, spec)]
    if spec.sparse_layers:
        checks.append(check_routing(measured, spec))
    if isinstance(generated, Check):
        checks.append(generated)
    else:
        trials, long = generated
        checks.append(check_generation(trials, measured, manifest.dimensions.top_k, subject.engine.rows))
        covered = max(len(passage.tokens) for passage in passages)
        checks.append(check_context(subject, long, covered, progress))
    checks += _check_tokenizer(subject, criteria)
    checks.append(check_quality(measured, passages, criteria.budget, allowed_ratio(subject, passages), spec.vocabulary))

    report = Report(
        model=manifest.origin.name,
        target=manifest.recipe.target,
        precision=manifest.recipe.precision,
        engine_ran=engine_ran,
        checks=checks,
        quality=summarize(measured, passages),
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
        source_hash=manifest.origin.weights_hash,
        plain_kl=float(measured.plain_kl[scored].mean(dtype=np.float64)),
        scored_hash=scored_hash,
        loss=[loss if counts else None for loss, counts in zip(measured.engine_loss.tolist(), scored, strict=True)],
        samples=[passage.tokens for passage in passages if passage.sampled],
    )
    if criteria.baseline is None:
        return report
    every_loss = measured.engine_loss.astype(np.float64)
    return replace(report, checks=[*checks, check_baseline(report, every_loss, criteria.baseline)])


def _passages(subject: Subject, criteria: Criteria, engine_ran: bool) -> list[Passage]:
    """A model that can read no text is judged on its own samples: a baseline's, if it has any, so that the two pair."""
    engine, architecture = subject.engine, subject.checkpoint.architecture
    passages = choose_passages(engine, architecture.spec, criteria.texts, brief=not engine_ran)
    if criteria.texts or passages[0].name != RANDOM or not engine_ran:
        return passages
    if criteria.baseline and (samples := criteria.baseline.samples):
        fits = all(len(tokens) <= engine.context and max(tokens) < architecture.spec.vocabulary for tokens in samples)
        return with_samples(passages, samples if fits else [])
    return with_samples(passages, sample_sequences(engine, architecture.config.bos_token_id))


def _generate(
    subject: Subject, passages: Sequence[Passage], progress: Progress
) -> tuple[list[Trial], LongSequence] | Check:
    """What the engine does beyond the passages, or the failure that ended it."""
    engine, text = subject.engine, [token for passage in passages for token in passage.tokens]
    progress("Generating")
    try:
        trials = try_batch(engine, text) + try_reuse(engine, text)
        long = read_long_sequence(subject, text)
        return trials + try_far(engine, long.tokens), long
    except BundleError as error:
        return Check("generation", False, str(error))


def _check_tokenizer(subject: Subject, criteria: Criteria) -> list[Check]:
    if (tokenizer := load_tokenizer(subject.checkpoint.folder, subject.checkpoint.architecture.config)) is not None:
        return [check_tokenizer(subject.engine.tokenizer, tokenizer, [*probe_texts(), *(criteria.texts or ())])]
    return [skipped("tokenizer", "the reference has none to compare with.")] if subject.engine.tokenizer else []


def _hash(tokens: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(tokens).encode())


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
