"""Is the engine's arithmetic right? Each bound is a multiple of noise measured on the same model and input.

Comparisons are written so that NaN fails them.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from moeforge.export.spec import DecoderSpec, SparseSpec
from moeforge.gates.passages import Passage
from moeforge.gates.report import Check
from moeforge.runtime.backend import Floats

STRETCH = 16  # positions that are averaged together
STRETCH_LIMIT = 4.0  # times the noise in that stretch
TOKEN_LIMIT = 8.0  # times the noise at the noisiest token
LEAST_NOISE = 1e-6
NEAR_MISS = 20.0  # times the limit
DRAWS = 8  # of the noise, after a near miss


def check_arithmetic(errors: Floats, noise: Floats, passages: Sequence[Passage], spec: DecoderSpec) -> Check:
    """Follows the residual stream through the layers, and names the first place where it departs."""
    places, share = _shares(errors, noise, passages)
    if (share <= 1).all():
        return Check(
            "arithmetic",
            True,
            f"Every layer stays within the noise of rounding ({share.max():.0%} of the limit).",
        )
    site = int((share > 1).any(0).argmax())
    stretch = int((share[:, site] > 1).argmax())
    size = (
        f"by {share[stretch, site]:.3g} times the limit" if np.isfinite(share[stretch, site]) else "to NaN or infinity"
    )
    return Check(
        "arithmetic",
        False,
        f"The engine first departs in {_site_name(site, spec)}, {size}, {places[stretch]}.",
    )


def is_near_miss(errors: Floats, noise: Floats, passages: Sequence[Passage]) -> bool:
    """Whether the noise should be measured better before the engine is failed.

    A few positions magnify rounding a hundredfold along one direction, and one draw of the noise may miss it.
    """
    return bool(1 < _shares(errors, noise, passages)[1].max() < NEAR_MISS)


def _shares(errors: Floats, noise: Floats, passages: Sequence[Passage]) -> tuple[list[str], Floats]:
    """Where each stretch lies, and how much of its limit it takes at each site, [stretches, sites]."""
    noise = np.maximum(noise, LEAST_NOISE)
    typical, noisiest = noise.mean(0), noise.max(0)
    places, shares = [], []
    for place, rows in _stretches(passages):
        error = errors[rows]
        # A few positions may be quiet by chance, so their noise counts as no less than the typical.
        on_average = error.mean(0) / (STRETCH_LIMIT * np.maximum(noise[rows].mean(0), typical))
        places.append(place)
        shares.append(np.maximum(on_average, error.max(0) / (TOKEN_LIMIT * noisiest)))
    return places, np.nan_to_num(np.array(shares), nan=np.inf, posinf=np.inf)


def _stretches(passages: Sequence[Passage]) -> Iterator[tuple[str, slice]]:
    offset = 0
    for passage in passages:
        phases = {"prefill": (0, passage.prefilled), "decode": (passage.prefilled, len(passage.tokens))}
        for phase, (start, end) in phases.items():
            if start == end:
                continue
            for part in np.array_split(np.arange(start, end), max(1, (end - start) // STRETCH)):
                place = f'in {phase} at positions {part[0]} to {part[-1]} of "{passage.name}"'
                yield place, slice(offset + part[0], offset + part[-1] + 1)
        offset += len(passage.tokens)


def _site_name(site: int, spec: DecoderSpec) -> str:
    layer, is_mlp = divmod(site, 2)
    if layer == len(spec.layers):
        return "the head"
    if not is_mlp:
        return f"the attention of layer {layer}" + (" (or the embeddings)" if layer == 0 else "")
    return f"the {'experts' if isinstance(spec.layers[layer].mlp, SparseSpec) else 'MLP'} of layer {layer}"
