"""Is the engine good enough? Its distance from the untouched model, against a budget."""

import math
from collections.abc import Sequence

import numpy as np

from moeforge.gates.budget import Budget
from moeforge.gates.measure import Measurements, Subject
from moeforge.gates.passages import Passage, scored_positions
from moeforge.gates.report import Check, Quality, skipped
from moeforge.gates.statistics import LEAST_POSITIONS, has_risen, mean_interval

# A model predicts a text if its loss is under this share of a uniform guess's.
TRAINED_LOSS_SHARE = 0.75
# On its own samples, loss says nothing if the engine that drew them is broken. But even after nonsense a trained
# model's predictions lie this many nats from uniform, and those of random weights do not.
TRAINED_NATS = 1.5

# How many times the KL of plain rounding an engine may have.
CALIBRATED_RATIO = 0.9  # 4-bit weights, on a text: calibration must have helped
INTEGER_RATIO = 1.5  # the CPU kernels, whose rounding the reference imitates closely
FLOAT_RATIO = 4.0  # kernels in floating point, which also round inside attention and between operators
LEAST_EXCESS = 1e-6  # in mean KL; two processors' float32 sums differ by less


def summarize(measured: Measurements, passages: Sequence[Passage]) -> Quality:
    """Over the scored positions, but for the split between prefill and decode."""
    scored, every_kl = scored_positions(passages), measured.kl.astype(np.float64)
    decoded = np.concatenate([np.arange(len(passage.tokens)) >= passage.prefilled for passage in passages])
    kl = every_kl[scored]
    with np.errstate(all="ignore"):  # a faulty engine may give NaN or infinity
        return Quality(
            mean_kl=float(kl.mean()),
            mean_kl_interval=mean_interval(kl),
            p99_kl=float(np.percentile(kl, 99)),
            top1_agreement=float((measured.engine_token == measured.source_token)[scored].mean()),
            perplexity_ratio=float(
                np.exp((measured.engine_loss - measured.source_loss)[scored].mean(dtype=np.float64))
            ),
            source_perplexity=float(np.exp(measured.source_loss[scored].mean(dtype=np.float64))),
            prefill_kl=float(every_kl[~decoded].mean()),
            decode_kl=float(every_kl[decoded].mean()),
        )


def allowed_ratio(subject: Subject, passages: Sequence[Passage]) -> float:
    """Without a text, confident random weights pass for trained ones, and calibration does little for those."""
    if any(weight.bits == 4 for weight in subject.weights.values()):
        return INTEGER_RATIO if any(passage.sampled for passage in passages) else CALIBRATED_RATIO
    return INTEGER_RATIO if subject.arithmetic.startswith("int") else FLOAT_RATIO


def check_quality(
    measured: Measurements, passages: Sequence[Passage], budget: Budget, ratio: float, vocabulary: int
) -> Check:
    """`ratio` is the multiple of plain rounding's KL that the engine may have."""
    quality, scored = summarize(measured, passages), scored_positions(passages)
    if not np.isfinite([measured.kl.mean(), quality.perplexity_ratio]).all():
        return Check("quality", False, "The logits hold NaN or infinity.")
    unfit = _unfit_input(measured, passages, quality, vocabulary)
    if unfit and not budget.set_by_user:
        return skipped("quality", unfit)
    limits = {
        f"mean KL {quality.mean_kl:.3g} (at most {budget.max_mean_kl:g})": quality.mean_kl <= budget.max_mean_kl,
        f"99th percentile {quality.p99_kl:.3g} (at most {budget.max_p99_kl:g})": quality.p99_kl <= budget.max_p99_kl,
        f"top-1 agreement {quality.top1_agreement:.1%} (at least {budget.min_top1_agreement:.1%})": (
            quality.top1_agreement >= budget.min_top1_agreement
        ),
        f"perplexity ratio {quality.perplexity_ratio:.3f} (at most {budget.max_perplexity_ratio:g})": (
            quality.perplexity_ratio <= budget.max_perplexity_ratio
        ),
    }
    if budget.follows_noise and not unfit:
        kl, plain_kl = (each[scored].astype(np.float64) for each in (measured.kl, measured.plain_kl))
        share = kl.mean() / max(plain_kl.mean(), LEAST_EXCESS / ratio)
        limit = f"KL {share:.3g} times that of plain rounding (at most {ratio:g}, give or take chance)"
        limits[limit] = not has_risen(kl - ratio * plain_kl, LEAST_EXCESS)
    if over := [limit for limit, met in limits.items() if not met]:
        return Check("quality", False, f"Over budget: {', '.join(over)}.")
    return Check("quality", True, f"Within budget: {', '.join(limits)}.")


def _unfit_input(measured: Measurements, passages: Sequence[Passage], quality: Quality, vocabulary: int) -> str | None:
    """Why default limits mean nothing here. Random weights, for one, are chaotic and have no quality to lose."""
    scored = scored_positions(passages)
    if scored.sum() < LEAST_POSITIONS:
        return f"the text has under {LEAST_POSITIONS} tokens to score."
    if quality.source_perplexity <= vocabulary**TRAINED_LOSS_SHARE:
        return None
    if not any(passage.sampled for passage in passages):
        return (
            f"the source itself cannot predict this input (perplexity {quality.source_perplexity:.0f} "
            f"with {vocabulary} tokens). Give a --text that it can, or a --budget."
        )
    if math.log(vocabulary) - measured.source_entropy[scored].mean() < TRAINED_NATS:
        return "on its own samples the source's predictions are nearly uniform, as those of random weights are."
    return None
