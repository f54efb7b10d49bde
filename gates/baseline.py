"""Has the engine got worse since an earlier report? Both its distance from its source and its loss are compared.

KL alone would miss a worse fine-tune, since each engine is then close to its own source.
"""

import numpy as np

from moeforge.gates.errors import GateInputError
from moeforge.gates.report import Check, Report, skipped
from moeforge.gates.statistics import LEAST_POSITIONS, Doubles, has_risen, rise_p_value

# In nats. Two processors' float32 sums differ by less.
LEAST_RISES = {"Mean KL": 1e-6, "Loss": 1e-4}


def expect_pairable(baseline: Report, input_hash: str, scored_hash: str) -> None:
    """Only the scored tokens must agree, so a chat template may change, or hold today's date."""
    if not np.isfinite(np.array(baseline.kl, np.float64)).all():
        raise GateInputError("The baseline's engine gave NaN or infinity. Record a new baseline.")
    if (baseline.scored_hash or baseline.input_hash) != (scored_hash if baseline.scored_hash else input_hash):
        raise GateInputError(
            "The baseline was measured on other tokens, so the two cannot be paired. "
            "Use the same --text, tokenizer, context and kind of target, or record a new baseline."
        )


def check_baseline(report: Report, every_loss: Doubles, baseline: Report) -> Check:
    """`every_loss` is the engine's at all positions, scored or not."""
    pairs = _paired(report, baseline) if baseline.scored_hash else _paired_with_means(report, every_loss, baseline)
    findings, regressed = [], False
    if baseline.source_hash not in (None, report.source_hash):
        findings.append("The source has changed since the baseline.")
    for name, (now, before) in pairs.items():
        regressed |= (risen := has_risen(now - before, LEAST_RISES[name]))
        finding = f"{'a' if risen else 'no'} significant regression (p = {rise_p_value(now - before):.2g})"
        findings.append(f"{name} went from {before.mean():.4g} to {now.mean():.4g}: {finding}.")
    detail = " ".join(findings)
    if not regressed and len(pairs["Loss"][0]) < LEAST_POSITIONS:
        return skipped("baseline", f"under {LEAST_POSITIONS} scored tokens may show no regression. {detail}")
    if not regressed and not baseline.scored_hash:
        reason = "the baseline holds only a mean loss, which shows only a large rise. Record a new one."
        return skipped("baseline", f"{reason} {detail}")
    return Check("baseline", not regressed, detail)


def _paired(report: Report, baseline: Report) -> dict[str, tuple[Doubles, Doubles]]:
    def scored(each: Report) -> Doubles:
        return np.array([pair for pair in zip(each.kl, each.loss, strict=True) if pair[1] is not None], np.float64).T

    return dict(zip(LEAST_RISES, zip(scored(report), scored(baseline), strict=True), strict=True))


def _paired_with_means(report: Report, every_loss: Doubles, baseline: Report) -> dict[str, tuple[Doubles, Doubles]]:
    """For a report that has no loss by position. Its mean is over all positions but each passage's last."""
    ends = np.cumsum([passage.length for passage in baseline.passages])
    loss = np.delete(every_loss[: ends[-1]], ends - 1)
    mean = np.log(baseline.quality.source_perplexity * baseline.quality.perplexity_ratio)
    return {
        "Mean KL": (np.array(report.kl[: ends[-1]]), np.array(baseline.kl)),
        "Loss": (loss, np.full_like(loss, mean)),
    }
