"""Resampling. Neighbouring positions are not independent, so blocks of them are drawn together."""

import numpy as np
from numpy.typing import NDArray

BLOCK = 16  # positions; fewer in a short text, since a few blocks can show nothing significant
LEAST_BLOCKS = 32
LEAST_POSITIONS = 100  # with fewer, a handful of near-ties can break a limit by chance
RESAMPLES = 4000
SIGNIFICANCE = 0.001

Doubles = NDArray[np.float64]


def mean_interval(values: Doubles) -> list[float]:
    """95%, by the bootstrap."""
    blocks, random = _block_sums(values), np.random.default_rng(0)
    means = [random.choice(blocks, (100, len(blocks))).sum(1) / len(values) for _ in range(RESAMPLES // 100)]
    return [float(each) for each in np.percentile(means, [2.5, 97.5])]


def rise_p_value(differences: Doubles) -> float:
    """A one-sided paired test: if nothing has changed, each block's difference is as likely to have either sign.

    Sums show a rise in a few blocks. Ranks show a small rise in most, which a few router flips would drown.
    Bonferroni's correction pays for trying both.
    """
    blocks, random = _block_sums(differences), np.random.default_rng(0)
    terms = np.stack([blocks, np.sign(blocks) * (1 + np.abs(blocks).argsort().argsort())], axis=1)
    sums = np.concatenate([random.choice([-1.0, 1.0], (100, len(blocks))) @ terms for _ in range(RESAMPLES // 100)])
    as_large = int((sums >= terms.sum(0)).sum(0).min())
    return min(1.0, 2 * (as_large + 1) / (RESAMPLES + 1))


def has_risen(differences: Doubles, least: float) -> bool:
    """Whether their mean is at least `least`, and significantly above 0. NaN has."""
    return not differences.mean() < least and rise_p_value(differences) < SIGNIFICANCE


def _block_sums(values: Doubles) -> Doubles:
    block = min(BLOCK, max(1, len(values) // LEAST_BLOCKS))
    return np.add.reduceat(values, np.arange(0, len(values), block))
