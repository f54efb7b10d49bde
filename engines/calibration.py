"""Rounds one layer's experts to 4 bits, each for the tokens that were routed to it.

Shape letters are those of export/decoder.py.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moeforge.engines.compensation import round_with_compensation
from moeforge.engines.quantize import pack, unpack
from moeforge.export.lazy_weight import LazyWeight

MATRICES = ("gate_up_proj", "down_proj")
BATCH_ELEMENTS = 1 << 23  # experts are rounded together up to this size, since the columns go one by one
MOST_IMPORTANCE = 100.0
DAMPING = 0.25
SENSITIVE_CHANGE = 3.0  # ordinary layers stay below 1


@dataclass(frozen=True)
class Traffic:
    """What went through a layer's experts."""

    inputs: Tensor  # [N, D]
    chosen: Tensor  # [N, K]
    shares: Tensor  # [N, K]
    residual: Tensor  # [N, D], after the layer


def round_experts(gate_up: Tensor, down: Tensor, traffic: Traffic, block: int) -> dict[str, Tensor]:
    """Packed codes and scales, by the names that `rounded_weight` reads."""
    directions = functional.normalize(traffic.inputs)
    pooled = directions.T @ directions / len(directions)
    parts: dict[str, list[Tensor]] = {}
    for batch in torch.arange(len(gate_up)).split(max(1, BATCH_ELEMENTS // gate_up[0].numel())):
        moments = zip(*(_moments(gate_up[e], traffic, e, pooled) for e in batch.tolist()), strict=True)
        for name, weights, own in zip(MATRICES, (gate_up, down), moments, strict=True):
            codes, scales = round_with_compensation(weights[batch], torch.stack(own), block)
            parts.setdefault(f"{name}.codes", []).append(pack((codes + 8).view(torch.uint8), 4).cpu())
            parts.setdefault(f"{name}.scales", []).append(scales.cpu())
    return {name: torch.cat(batches) for name, batches in parts.items()}


def rounded_weight(codes: Tensor, scales: Tensor) -> LazyWeight:
    """The values that the codes stand for. Each backend's quantiser reproduces them exactly."""

    def experts() -> Iterator[Tensor]:
        for its_codes, its_scales in zip(codes, scales, strict=True):
            steps = unpack(its_codes, 4).float().sub_(8).view(*its_scales.shape, -1)
            yield steps.mul_(its_scales.unsqueeze(-1)).flatten(1)

    return LazyWeight.of_matrices(experts, (*codes.shape[:2], 2 * codes.shape[2]))


def sensitive_layers(changes: Mapping[int, Tensor], final: Tensor) -> list[int]:
    """The few that change some token's residual, [N] in size, by far more than is left of it at the end.

    Such a change is later cancelled, and its rounding error is not. Compensation is no help, since the
    inputs that cause it lie in one or two channels.
    """
    worst = {layer: float((change / final).max()) for layer, change in changes.items()}
    ranked = sorted(worst, key=worst.__getitem__, reverse=True)[: max(2, len(worst) // 8)]
    return sorted(layer for layer in ranked if worst[layer] > SENSITIVE_CHANGE)


def _moments(gate_up: Tensor, traffic: Traffic, expert: int, pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Of the inputs of the expert's two matrices, in units of one ordinary token."""
    tokens, ranks = torch.where(traffic.chosen == expert)
    inputs = traffic.inputs[tokens]
    gate, up = functional.linear(inputs, gate_up).chunk(2, dim=1)
    hidden = functional.silu(gate) * up

    # A token counts by what the expert does to its residual.
    effect = traffic.shares[tokens, ranks] * hidden.norm(dim=1) / traffic.residual[tokens].norm(dim=1)
    importance = (effect / effect.nanmedian()).nan_to_num(0).clamp(max=MOST_IMPORTANCE).sqrt().unsqueeze(1)
    first, second = (functional.normalize(each).mul_(importance) for each in (inputs, hidden))

    # The fewer tokens an expert saw, the more the whole layer's inputs speak for it, and then plain rounding.
    return _damped(first.T @ first + 2 * len(pooled) * pooled, len(tokens)), _damped(second.T @ second, len(tokens))


def _damped(moments: Tensor, tokens: int) -> Tensor:
    # A model that overflows is left for the gate to explain.
    moments.nan_to_num_(0).diagonal().add_(1 + DAMPING * tokens / len(moments))
    return moments
