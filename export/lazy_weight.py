"""A weight that is read, transformed and written a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype

# Small enough that each step of a transformation finds its input in the processor's cache.
PIECE_ELEMENTS = 1 << 19


class LazyWeight(ir.LazyTensor):
    """An ONNX initializer whose memory use is one piece, whatever its size.

    `pieces` yields the values in row-major order, as [rows, last axis] blocks of any floating or
    integer type; they are cast to `dtype` on the way out. No piece spans two experts.
    """

    def __init__(self, pieces: Callable[[], Iterator[torch.Tensor]], shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(self._join, from_torch_dtype(dtype), ir.Shape(shape))
        self.pieces = pieces
        self.torch_dtype = dtype

    @classmethod
    def of_matrices(cls, matrices: Callable[[], Iterator[torch.Tensor]], shape: Sequence[int]) -> "LazyWeight":
        """A float32 weight made of `matrices` (or vectors), laid end to end."""
        rows = math.ceil(PIECE_ELEMENTS / shape[-1])
        return cls(
            lambda: (piece for matrix in matrices() for piece in torch.atleast_2d(matrix).split(rows)),
            shape,
            torch.float32,
        )

    def map(
        self, transform: Callable[[torch.Tensor], torch.Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> "LazyWeight":
        """Applies a function that treats each row by itself."""
        return LazyWeight(lambda: map(transform, self.pieces()), shape, dtype)

    def astype(self, dtype: torch.dtype) -> "LazyWeight":
        return LazyWeight(self.pieces, self.shape.numpy(), dtype)

    def tofile(self, file: IO[bytes]) -> None:
        for piece in self.pieces():
            file.write(piece.to(self.torch_dtype).contiguous().view(torch.uint8).numpy().data)

    def _join(self) -> TorchTensor:
        joined = torch.cat([piece.flatten() for piece in self.pieces()])
        return TorchTensor(joined.to(self.torch_dtype).reshape(self.shape.numpy()))
