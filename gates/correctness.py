"""Are the engine's weights and its choices of experts right?

Comparisons are written so that NaN fails them.
"""

from collections.abc import Sequence

import numpy as np

from moeforge.export.spec import DecoderSpec, SparseSpec
from moeforge.gates.arithmetic import LEAST_NOISE
from moeforge.gates.measure import Measurements
from moeforge.gates.report import Check
from moeforge.gates.rounded_weights import WeightError
from moeforge.runtime.backend import Floats

FLIP_LIMIT = 4.0  # times the largest noise in that layer's router logits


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


def check_routing(measured: Measurements, spec: DecoderSpec) -> Check:
    """A flip between experts that the reference all but ties is noise. Any other is a fault."""
    limits = flip_limits(measured)
    for layer, margins, limit in zip(sparse_layer_numbers(spec), measured.flip_margin.T, limits, strict=True):
        if not (margins <= limit).all():
            detail = (
                f"The router of layer {layer} leaves out an expert that leads by {margins.max():.3g}, "
                f"where rounding explains at most {limit:.3g}."
            )
            return Check("routing", False, detail)
    flipped = (measured.flip_margin > 0).mean()
    return Check("routing", True, f"{flipped:.1%} of the choices of experts differ, all at near-ties.")


def flip_limits(measured: Measurements) -> Floats:
    """For each sparse layer, the largest lead of one expert over another that rounding can overturn."""
    limits: Floats = FLIP_LIMIT * np.maximum(measured.router_noise.max(0), LEAST_NOISE)
    return limits


def sparse_layer_numbers(spec: DecoderSpec) -> list[int]:
    return [number for number, layer in enumerate(spec.layers) if isinstance(layer.mlp, SparseSpec)]
