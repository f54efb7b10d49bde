"""The kernels' tilings, and the choice among them. None of them changes a result by more than the order of its sums."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from moeforge.triton_ops.matrix import Matrix

Tiling = TypeVar("Tiling")


class MatvecTiling(NamedTuple):
    """Of a kernel that multiplies one token by a matrix."""

    tile_bytes: int  # of weights, which a program asks for all at once
    num_warps: int


MATVEC_TILINGS = (MatvecTiling(32768, 8), MatvecTiling(16384, 4), MatvecTiling(65536, 8))


class MatmulTiling(NamedTuple):
    """Of a kernel that multiplies many tokens by a matrix, on the tensor cores."""

    token_tile: int
    row_tile: int  # rows of the matrix
    tile: int  # along its width
    num_warps: int
    num_stages: int
    transposed: bool = False  # whether the weights are the left operand, which on Hopper may come from registers
    tma: bool = False  # whether Hopper's copy engine fetches the weights
    half_tail: bool = False  # whether an expert's last few tokens get a tile of half the size


class Tuning:
    """The tiling chosen for each matmul. It also notes which matmuls were asked about, for a tuner to go through."""

    def __init__(self, choices: Mapping[str, str]) -> None:
        self.choices = dict(choices)  # the `repr` of a candidate. One that is no longer offered is ignored
        self.candidates: dict[str, list[str]] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _applied.set(self)
        try:
            yield
        finally:
            _applied.reset(token)


_applied: ContextVar[Tuning | None] = ContextVar("tuning", default=None)


def tuned(kernel: str, matrix: Matrix, candidates: Sequence[Tiling]) -> Tiling:
    """The first candidate, unless the applied tuning has chosen another."""
    if (tuning := _applied.get()) is None:
        return candidates[0]
    name = f"{kernel} of {matrix.outputs} x {matrix.width} at {matrix.bits} bits"
    by_name = {repr(candidate): candidate for candidate in candidates}
    tuning.candidates[name] = list(by_name)
    return by_name.get(tuning.choices.get(name, ""), candidates[0])
