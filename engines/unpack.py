"""Reads a bundle's weights back as float32, whichever backend they were laid out for.

A weight is stored under its parameter's name, then ".interleaved" if gate and up rows alternate, or
".padded3" if three rows of zeros follow its own, then ".panels" if it is laid out for the CPU kernels,
then the type of its codes if it is quantised; the scales of those codes end in ".scales".
"""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from moeforge.engines.cpu.panels import from_words
from moeforge.engines.quantize import unpack
from moeforge.runtime.cpu.program import LANES
from moeforge.runtime.weight_file import RawWeight, map_weights

NAME = re.compile(
    r"(?P<stem>(?P<parameter>.*?)((?P<interleaved>\.interleaved)|\.padded(?P<padding>\d+))?(?P<panels>\.panels)?)"
    r"(\.u?int(?P<bits>\d))?"
)
SIGNED = ("INT8", "INT4")
TYPES = {"FLOAT": torch.float32, "BFLOAT16": torch.bfloat16, "FLOAT16": torch.float16, "INT16": torch.int16}
TYPES |= dict.fromkeys(("UINT8", *SIGNED), torch.uint8)


@dataclass(frozen=True)
class StoredWeight:
    """A matrix, or all experts' matrices one below the other."""

    values: Tensor  # [rows, bytes or numbers]
    scales: Tensor | None  # [rows, blocks]
    bits: int | None
    order: Tensor  # where each of the source's rows is stored
    signed: bool = False  # codes in two's complement, not around a zero of 2^(bits-1)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.order), self.values.shape[1] * 8 // (self.bits or 8)

    @property
    def block(self) -> int:
        """How many weights of a row share a scale."""
        return self.shape[1] // (1 if self.scales is None else self.scales.shape[1])

    def read(self, rows: slice) -> Tensor:
        values = self.values.index_select(0, self.order[rows])
        if self.scales is None or self.bits is None:
            return values.float()
        codes, zero = unpack(values, self.bits), 2 ** (self.bits - 1)
        steps = (codes ^ zero if self.signed else codes).float().sub_(zero).unflatten(1, (-1, self.block))
        return torch.flatten(steps.mul_(self.scales[self.order[rows]].unsqueeze(-1)), 1)


class PanelWeight(StoredWeight):
    """`values` is [panels, lines, LANES, 2], and `scales` [panels, blocks, LANES]."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.order), self.values.shape[1] * 32 // (self.bits or 8)

    def read(self, rows: slice) -> Tensor:
        assert self.scales is not None
        assert self.bits is not None
        first, end, _ = rows.indices(len(self.order))
        panels = slice(first // LANES, -(-end // LANES))
        steps = from_words(self.values[panels], self.bits).float().unflatten(1, (-1, self.block))
        weights: Tensor = steps.mul_(self.scales[panels].mT.reshape(len(steps), -1, 1)).flatten(1)
        return weights[first % LANES :][: end - first]


def stored_weights(folder: Path) -> dict[str, StoredWeight]:
    """The bundle's matrices, by the decoder's parameter names."""
    raw = map_weights(folder)
    weights: dict[str, StoredWeight] = {}
    for name, weight in raw.items():
        parts = NAME.fullmatch(name)
        if parts is None or len(weight.shape) < 2 or weight.dtype not in TYPES or name.endswith(".scales"):
            continue
        bits, padding = int(parts["bits"] or 0) or None, int(parts["padding"] or 0)
        scales = _rows(raw[f"{parts['stem']}.scales"]) if bits else None
        if scales is not None and parts["panels"]:
            words, order = _rows(weight).unflatten(1, (-1, LANES, 2)), torch.arange(len(scales) * LANES - padding)
            weights[parts["parameter"]] = PanelWeight(words, scales.unflatten(1, (-1, LANES)), bits, order)
            continue
        values = _rows(weight) if scales is None else torch.from_numpy(weight.data).view(len(scales), -1)
        order = torch.arange(len(values) - padding)
        if parts["interleaved"]:
            order = order.view(weight.shape[0], -1, 2).transpose(1, 2).flatten()
        weights[parts["parameter"]] = StoredWeight(values, scales, bits, order, weight.dtype in SIGNED)
    return weights


def _rows(weight: RawWeight) -> Tensor:
    return torch.from_numpy(weight.data).view(TYPES[weight.dtype]).view(-1, weight.shape[-1])
