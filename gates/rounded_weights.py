"""Gives the reference a bundle's own weights, and measures how far they lie from the source's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moeforge.engines.unpack import StoredWeight
from moeforge.gates.errors import GateInputError

ROWS_AT_ONCE = 512

# The root-mean-square error allowed, in rounding steps. Plain rounding gives 0.29; the smaller
# the part, the further it may stray by chance.
STEP_LIMITS = {"matrix": 0.5, "row": 0.7, "block": 1.0}

Parameters = Iterable[tuple[str, nn.Parameter]]


@dataclass(frozen=True)
class WeightError:
    """The part of a matrix that comes closest to its limit, or goes furthest past it."""

    matrix: str
    part: str
    share_of_limit: float
    relative: float  # of the whole matrix
    plainly_rounded: bool  # whether the bundle holds exactly what plain rounding gives


def adopt_weights(parameters: Parameters, stored: Mapping[str, StoredWeight]) -> None:
    """Overwrites the matrices among `parameters`, which go by transformers' names less "model."."""
    for _, matrix, weight, first_row in _paired(parameters, stored):
        for rows, rounded in _pieces(matrix, weight, first_row):
            rows.copy_(rounded)


def compare_and_round(parameters: Parameters, stored: Mapping[str, StoredWeight]) -> list[WeightError]:
    """Compares each matrix with the bundle's, and then rounds it plainly to the format that the bundle has for it."""
    return [_compare_and_round(*pair) for pair in _paired(parameters, stored)]


def _paired(
    parameters: Parameters, stored: Mapping[str, StoredWeight]
) -> Iterator[tuple[str, Tensor, StoredWeight, int]]:
    """Each matrix's name and values, the stored weight that holds it, and its first row there."""
    for packed_name, parts in _by_packed_name(parameters).items():
        weight = stored.get(packed_name)
        matrices = [matrix for name, parameter in parts for matrix in _matrices(name, parameter)]
        if weight is None or weight.shape != (sum(len(m) for _, m in matrices), matrices[0][1].shape[1]):
            raise GateInputError(
                f"The bundle has no {parts[0][0]} of the reference's shape. "
                "Give a reference of the architecture that the bundle was built from."
            )
        first_row = 0
        for name, matrix in matrices:
            yield name, matrix, weight, first_row
            first_row += len(matrix)


def _pieces(matrix: Tensor, weight: StoredWeight, first_row: int) -> Iterator[tuple[Tensor, Tensor]]:
    for rows in matrix.split(ROWS_AT_ONCE):
        yield rows, weight.read(slice(first_row, first_row + len(rows))).to(rows.device)
        first_row += len(rows)


def _by_packed_name(parameters: Parameters) -> dict[str, list[tuple[str, nn.Parameter]]]:
    """A bundle stores q, k and v as one matrix, and gate and up as another. Routers and gates stay exact."""
    groups = defaultdict(list)
    for name, parameter in parameters:
        if parameter.ndim > 1 and not re.search(r"(gate|router)\.weight", name):
            packed = re.sub(r"\b[qkv]_proj", "qkv_proj", re.sub(r"\b(gate|up)_proj", "gate_up_proj", name))
            groups[packed.replace("block_sparse_moe", "mlp")].append((name, parameter))
    return groups


def _matrices(name: str, parameter: nn.Parameter) -> Iterator[tuple[str, Tensor]]:
    if parameter.ndim == 2:
        yield name, parameter.data
    else:
        yield from ((f"{name} of expert {expert}", matrix) for expert, matrix in enumerate(parameter.data))


def _compare_and_round(name: str, matrix: Tensor, weight: StoredWeight, first_row: int) -> WeightError:
    errors, steps, size, plainly_rounded = [], [], float(matrix.norm()), True
    for source, rounded in _pieces(matrix, weight, first_row):
        blocks = source.unflatten(1, (-1, weight.block))
        errors.append(torch.linalg.vector_norm(rounded.view_as(blocks) - blocks, dim=-1))
        steps.append(_step(blocks.abs().amax(-1), weight))
        _round_plainly(blocks, weight)
        plainly_rounded &= source.equal(rounded)

    error = torch.cat(errors)  # [rows, blocks]
    in_steps = (error / torch.cat(steps)).square().nan_to_num(nan=torch.inf) / weight.block  # mean squares
    by_part = {"matrix": in_steps.mean(), "row": in_steps.mean(1), "block": in_steps}
    shares = {part: float(squares.max().sqrt()) / STEP_LIMITS[part] for part, squares in by_part.items()}
    part = next((part for part in shares if shares[part] > 1), max(shares, key=shares.__getitem__))
    row, block = divmod(int(in_steps.argmax()), in_steps.shape[1])
    places = {
        "matrix": "all rows",
        "row": f"row {int(by_part['row'].argmax())}",
        "block": f"row {row}, block {block}",
    }
    return WeightError(name, places[part], shares[part], float(error.norm()) / (size or 1), plainly_rounded)


def _round_plainly(blocks: Tensor, weight: StoredWeight) -> None:
    """In place, to the nearest value. This is the gate's own code, so that a worse quantiser cannot hide behind it."""
    if weight.bits is None or weight.scales is None:
        blocks.copy_(blocks.to(weight.values.dtype))
        return
    top, lowest, highest = 2 ** (weight.bits - 1), blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    extreme = highest.where(highest > -lowest, lowest)
    scales = (extreme.abs() / (top - 1) if weight.bits == 8 else extreme / -top).to(weight.scales.dtype).float()
    blocks.div_(scales.where(scales != 0, 1)).round_().clamp_(-top, top - 1).mul_(scales)


def _step(largest: Tensor, weight: StoredWeight) -> Tensor:
    """The gap between neighbouring values of the stored format, worked out from the source alone."""
    if weight.bits:
        return torch.clamp(largest / (2 ** (weight.bits - 1) - 1), min=torch.finfo(torch.float32).tiny)
    number = torch.finfo(weight.values.dtype)
    return (largest.clamp(min=number.tiny) * number.eps).clamp(min=torch.finfo(torch.float32).tiny)
