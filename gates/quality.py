"""Is the engine good enough? Its distance from the untouched model, against a budget and a baseline."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeforge.gates.budget import Budget
from moeforge.gates.measure import Measurements
from moeforge.gates.passages import Passage
from moeforge.gates.report import Check, Quality

BLOCK = 16  # neighbouring positions are not independent, so statistics resample blocks of them
RESAMPLES = 4000
SIGNIFICANCE = 0.001
LEAST_REGRESSION = 1e-6  # in mean KL; two processors' float32 sums differ by less

# A model predicts its text if its loss is under this share of a uniform guess's.
TRAINED_LOSS_SHARE = 0.75
LEAST_POSITIONS = 100  # with fewer, a handful of near-ties can break a budget by chance


def summarize(measured: Measurements, passages: Sequence[Passage]) -> Quality:
    kl = measured.kl.astype(np.float64)
    decoded = np.concatenate([np.arange(len(passage.tokens)) >= passage.prefilled for passage in passages])
    predictions = len(kl) - len(passages)
    blocks = _block_sums(kl)
    random = np.random.default_rng(0)
    means = [random.choice(blocks, len(blocks)).sum() / len(kl) for _ in range(RESAMPLES)]
    with np.errstate(all="ignore"):  # a faulty engine may give NaN or infinity
        return Quality(
            mean_kl=float(kl.mean()),
            mean_kl_interval=np.percentile(means, [2.5, 97.5]).tolist(),
            p99_kl=float(np.percentile(kl, 99)),
            top1_agreement=float((measured.engine_token == measured.source_token).mean()),
            perplexity_ratio=float(np.exp((measured.engine_loss - measured.source_loss).sum() / predictions)),
            source_perplexity=float(np.exp(measured.source_loss.sum(dtype=np.float64) / predictions)),
            prefill_kl=float(kl[~decoded].mean()),
            decode_kl=float(kl[decoded].mean()),
        )


def check_quality(quality: Quality, budget: Budget, vocabulary: int, positions: int) -> Check:
    if not np.isfinite([quality.mean_kl, quality.perplexity_ratio]).all():
        return Check("quality", False, "The logits hold NaN or infinity.")
    if not budget.set_by_user and positions < LEAST_POSITIONS:
        return Check("quality", True, f"Measured but not judged: the text has under {LEAST_POSITIONS} tokens.")
    if not budget.set_by_user and quality.source_perplexity > vocabulary**TRAINED_LOSS_SHARE:
        # Random weights are far more chaotic than trained ones, and have no quality to lose.
        detail = (
            f"Measured but not judged: the source itself cannot predict this input "
            f"(perplexity {quality.source_perplexity:.0f} with {vocabulary} tokens)."
        )
        return Check("quality", True, detail)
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
    if over := [limit for limit, met in limits.items() if not met]:
        return Check("quality", False, f"Over budget: {', '.join(over)}.")
    return Check("quality", True, f"Within budget: {', '.join(limits)}.")


def check_baseline(kl: ArrayLike, baseline_kl: ArrayLike) -> Check:
    """A one-sided paired test: if nothing changed, each block's difference is as likely to have either sign."""
    now, before = np.asarray(kl, np.float64), np.asarray(baseline_kl, np.float64)
    blocks = _block_sums(now - before)
    random = np.random.default_rng(0)
    as_large = sum(blocks @ random.choice([-1, 1], len(blocks)) >= blocks.sum() for _ in range(RESAMPLES))
    p_value = (as_large + 1) / (RESAMPLES + 1)
    passed = bool(p_value >= SIGNIFICANCE or now.mean() - before.mean() < LEAST_REGRESSION)
    finding = "no significant regression" if passed else "a significant regression"
    return Check(
        "baseline",
        passed,
        f"Mean KL went from {before.mean():.3g} to {now.mean():.3g}: {finding} (p = {p_value:.2g}).",
    )


def _block_sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.add.reduceat(values, np.arange(0, len(values), BLOCK))
