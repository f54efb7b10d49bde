"""Is the engine right? Each bound is a multiple of noise measured on the same model and input.

Comparisons are written so that NaN fails them.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from moeforge.export.spec import DecoderSpec, SparseSpec
from moeforge.gates.measure import Measurements
from moeforge.gates.passages import Passage
from moeforge.gates.report import Check
from moeforge.gates.rounded_weights import WeightError

STRETCH = 16  # positions that are averaged together
STRETCH_LIMIT = 4.0  # times the noise in that stretch
TOKEN_LIMIT = 8.0  # times the noise at the noisiest token
FLIP_LIMIT = 4.0  # times the largest noise in that layer's router logits
LEAST_NOISE = 1e-6


def check_weights(errors: Sequence[WeightError]) -> Check:
    if faulty := [error for error in errors if not error.share_of_limit <= 1]:
        first = faulty[0]
        others = f" So are {len(faulty) - 1} more." if len(faulty) > 1 else ""
        detail = (
            f"{first.matrix} ({first.part}) is {first.share_of_limit:.3g} times further from the source than "
            f"rounding can take it; the matrix's relative error is {first.relative:.2%}.{others}"
        )
        return Check("weights", False, detail)
    largest = max(error.relative for error in errors)
    return Check(
        "weights",
        True,
        f"All {len(errors)} matrices are the source's, rounded (relative error at most {largest:.2%}).",
    )


def check_arithmetic(measured: Measurements, passages: Sequence[Passage], spec: DecoderSpec) -> Check:
    """Follows the residual stream through the layers, and names the first place where it departs."""
    noise = np.maximum(measured.noise, LEAST_NOISE)
    typical, noisiest = noise.mean(0), noise.max(0)
    places, shares = [], []
    for place, rows in _stretches(passages):
        error = measured.error[rows]
        # A few positions may be quiet by chance, so their noise counts as no less than the typical.
        on_average = error.mean(0) / (STRETCH_LIMIT * np.maximum(noise[rows].mean(0), typical))
        places.append(place)
        shares.append(np.maximum(on_average, error.max(0) / (TOKEN_LIMIT * noisiest)))
    share = np.nan_to_num(np.array(shares), nan=np.inf, posinf=np.inf)  # [stretches, sites], of the limit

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


def check_routing(measured: Measurements, spec: DecoderSpec) -> Check:
    """A flip between experts that the reference all but ties is noise. Any other is a fault."""
    limits = FLIP_LIMIT * np.maximum(measured.router_noise.max(0), LEAST_NOISE)
    for layer, margins, limit in zip(sparse_layer_numbers(spec), measured.flip_margin.T, limits, strict=True):
        if not (margins <= limit).all():
            detail = (
                f"The router of layer {layer} leaves out an expert that leads by {margins.max():.3g}, "
                f"where rounding explains at most {limit:.3g}."
            )
            return Check("routing", False, detail)
    flipped = (measured.flip_margin > 0).mean()
    return Check("routing", True, f"{flipped:.1%} of the choices of experts differ, all at near-ties.")


def sparse_layer_numbers(spec: DecoderSpec) -> list[int]:
    return [number for number, layer in enumerate(spec.layers) if isinstance(layer.mlp, SparseSpec)]


def _stretches(passages: Sequence[Passage]) -> Iterator[tuple[str, slice]]:
    offset = 0
    for passage in passages:
        phases = {"prefill": (0, passage.prefilled), "decode": (passage.prefilled, len(passage.tokens))}
        for phase, (start, end) in phases.items():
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
