"""Does the engine generate what its teacher-forced steps, which the reference has checked, say that it should?"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeforge.gates.arithmetic import LEAST_NOISE, TOKEN_LIMIT
from moeforge.gates.correctness import flip_limits
from moeforge.gates.measure import Measurements
from moeforge.gates.report import Check
from moeforge.runtime.backend import Floats
from moeforge.runtime.trials import LIMIT_AFTER_TIE, Trial, typical_errors


def check_generation(trials: Sequence[Trial], measured: Measurements, top_k: int, rows: int) -> Check:
    usual, limit = TOKEN_LIMIT * np.maximum(np.percentile(measured.logit_noise, [90, 100]), LEAST_NOISE)
    findings = [(case, error, usual) for case, error in typical_errors(trials).items()]
    for trial in trials:  # a fault in one row alone moves no median
        tied = _after_a_near_tie(trial, top_k, flip_limits(measured))
        findings.append((trial.case, trial.errors[~tied].max(initial=0), limit))
        if tied.sum() > 2:
            findings.append((trial.case, float(np.median(trial.errors[tied])), max(usual, LIMIT_AFTER_TIE)))
    for case, error, most in findings:
        if not error <= most:
            detail = (
                f"Generating {case}, the logits are {error:.2%} from the teacher-forced ones, "
                f"where rounding explains at most {most:.2%}."
            )
            return Check("generation", False, detail)
    tokens = sum(len(trial.errors) for trial in trials)
    detail = (
        f"All {tokens} tokens generated in batches of up to {rows}, after reused prefixes and far into the context "
        "follow the teacher-forced logits."
    )
    return Check("generation", True, detail)


def _after_a_near_tie(trial: Trial, top_k: int, limits: Floats) -> NDArray[np.bool_]:
    """For each new token, whether rounding could have tipped a router by then."""
    if trial.router_logits is None or trial.router_logits.shape[1] == top_k * len(limits):
        return np.zeros(len(trial.errors), bool)
    ranked = np.sort(trial.router_logits.reshape(len(trial.router_logits), len(limits), -1))  # [N, layers, E]
    tied = (ranked[..., -top_k] - ranked[..., -top_k - 1] <= limits).any(1)
    return np.logical_or.accumulate(tied)[-len(trial.errors) :]
