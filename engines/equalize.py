"""Evens out the columns of each matrix before it is quantised, without changing what the model computes.

The weights of a block share one scale, so a column that is far larger than its neighbours rounds them to zero. Such a
column is divided by a power of two, and whatever feeds it is multiplied by the same: a norm's gain, a row of the up
projection, or a row of the value projection. This is cross-layer equalisation (Nagel and others, 2019).

Shape letters are those of export/decoder.py.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from moeforge.engines.graph_edits import lazy_weight
from moeforge.export.lazy_weight import LazyWeight
from moeforge.export.spec import DecoderSpec
from moeforge.runtime.progress import Advance

LEAST_SHIFT = 3  # a column is left alone unless it is 2^3 times the median column, or that much smaller

Weights = Mapping[str, ir.Value]


@dataclass(frozen=True)
class _Shift:
    """The powers of two that divide the columns of one site, [channels] or for experts [E, channels]."""

    site: str  # the norm before the columns, or else the matrix that has them
    exponents: Tensor


def equalize(model: ir.Model, spec: DecoderSpec, advance: Advance) -> dict[str, dict[int, int]]:
    """Edits the traced model. Returns each site's exponents by channel, leaving out those that are 0."""
    weights, shifts = model.graph.initializers, []
    for layer in range(len(spec.layers)):
        attention, mlp = f"layers.{layer}.self_attn", [name for name in weights if f"layers.{layer}.mlp." in name]
        downs = [name for name in mlp if "down_proj" in name]
        # Columns with a norm before them go last, since their matrices' rows may have to be evened out first.
        if spec.clip_qkv is None:  # a clip does not commute with a factor
            shifts.append(_after_values(weights, attention, spec))
        shifts += [_after_up(weights, down) for down in downs]
        shifts.append(_after_norm(weights, f"layers.{layer}.input_layernorm", [f"{attention}.qkv_proj.weight"]))
        readers = [name for name in mlp if name not in downs]
        shifts.append(_after_norm(weights, f"layers.{layer}.post_attention_layernorm", readers))
        advance(layer + 1, len(spec.layers))
    if not spec.tied_embeddings:
        shifts.append(_after_norm(weights, "norm", ["lm_head.weight"]))
    return {
        shift.site: {channel: int(each) for channel, each in enumerate(shift.exponents.flatten().tolist()) if each}
        for shift in shifts
        if shift.exponents.any()
    }


def _after_norm(weights: Weights, norm: str, readers: list[str]) -> _Shift:
    gain = weights[f"{norm}.weight"]
    # Routers and gates are not quantised, so they follow the other matrices and have no say.
    energy = sum(_column_energy(weights[name]).sum(0) for name in readers if not name.endswith("gate.weight"))
    exponents = _exponents(torch.as_tensor(energy), lambda: _column_energy(gain)[0])
    _scale(gain, columns=exponents)
    for name in readers:
        _scale(weights[name], columns=-exponents)
    return _Shift(norm, exponents)


def _after_up(weights: Weights, down: str) -> _Shift:
    gate_up, energy = weights[down.replace("down_proj", "gate_up_proj")], _column_energy(weights[down])  # [E, F]
    exponents = _exponents(energy, lambda: _row_energy(gate_up).view(len(energy), 2, -1)[:, 1])
    _scale(gate_up, rows=torch.cat([torch.zeros_like(exponents), exponents], dim=1))
    _scale(weights[down], columns=-exponents)
    return _Shift(down.removesuffix(".weight"), exponents)


def _after_values(weights: Weights, attention: str, spec: DecoderSpec) -> _Shift:
    qkv, output = weights[f"{attention}.qkv_proj.weight"], weights[f"{attention}.o_proj.weight"]
    energy = _column_energy(output).view(spec.kv_heads, -1, spec.head_size)  # [G, H/G, S]
    exponents = _exponents(energy.sum(1).flatten(), lambda: _row_energy(qkv)[-spec.qkv_widths[2] :])
    of_rows = torch.cat([torch.zeros(sum(spec.qkv_widths[:2])), exponents])
    _scale(qkv, rows=of_rows)
    if spec.qkv_bias:
        _scale(weights[f"{attention}.qkv_proj.bias"], columns=of_rows)
    _scale(output, columns=-exponents.view(spec.kv_heads, 1, -1).expand_as(energy).flatten())
    return _Shift(f"{attention}.o_proj", exponents)


def _exponents(column_energy: Tensor, feed_energy: Callable[[], Tensor]) -> Tensor:
    """A large column always shrinks. A small one grows only if its feed is large: otherwise it is merely unused."""
    columns = _doublings(column_energy)
    uneven = columns >= LEAST_SHIFT
    if (small := columns <= -LEAST_SHIFT).any():
        uneven |= small & (_doublings(feed_energy()) >= -columns / 2)
    return columns.round() * uneven


def _doublings(energy: Tensor) -> Tensor:
    """By how many doublings each channel's size exceeds the median's. 0 for a channel of zeros."""
    sizes = energy.where(energy > 0, torch.nan).log2() / 2
    return (sizes - sizes.nanmedian(-1, keepdim=True).values).nan_to_num(0, 0, 0)


def _column_energy(value: ir.Value) -> Tensor:
    """Sums of squares, [experts or 1, columns]."""
    weight = lazy_weight(value)
    shape = weight.shape.numpy()
    energy = torch.zeros(math.prod(shape[:-2]), shape[-1])
    for expert, _, piece in _placed_pieces(weight):
        energy[expert] += piece.float().square().sum(0)
    return energy


def _row_energy(value: ir.Value) -> Tensor:
    return torch.cat([piece.float().square().sum(1) for piece in lazy_weight(value).pieces()])


def _scale(value: ir.Value, *, rows: Tensor | None = None, columns: Tensor | None = None) -> None:
    """Multiplies by powers of two: one for each row, or one for each column of each expert or of all."""
    weight = lazy_weight(value)
    shape = weight.shape.numpy()

    def pieces() -> Iterator[Tensor]:
        for expert, first, piece in _placed_pieces(weight):
            if rows is not None:
                yield piece.float() * rows.flatten()[first : first + len(piece), None].exp2()
            elif columns is not None:
                yield piece.float() * columns.expand(math.prod(shape[:-2]), -1)[expert].exp2()

    if any(exponents is not None and exponents.any() for exponents in (rows, columns)):
        value.const_value = LazyWeight(pieces, shape, weight.torch_dtype)


def _placed_pieces(weight: LazyWeight) -> Iterator[tuple[int, int, Tensor]]:
    """Each piece with its expert, and its first row among those of all experts. A vector is one row."""
    shape, first = weight.shape.numpy(), 0
    for piece in weight.pieces() if len(shape) > 1 else [torch.cat(list(weight.pieces()), dim=1)]:
        yield first // shape[1] if len(shape) == 3 else 0, first, piece
        first += len(piece)
