"""Tiles: a few rows of LANES numbers that stay in vector registers. A tile of one row broadcasts.

LLVM fits a row to the processor: one register with AVX-512, two with AVX2, four with NEON.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model
from numba.np.unsafe import ndarray
from numpy.typing import NDArray

from moeforge.runtime.cpu.primitives import I32, call, kernel, primitive
from moeforge.runtime.cpu.program import LANES

Addresses = tuple[int, ...]  # one for each row of a tile
Tile = Any
first: Callable[..., Addresses] = ndarray.to_fixed_tuple  # so many of an array

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
ROWS = 8 if "+avx512bw" in FEATURES else 4  # as many as leave registers for the other operands

FLOATS, SUMS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
SHORTS, PAIRS = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


class _Row(types.Type):
    def __init__(self, vector: ir.VectorType) -> None:
        super().__init__(str(vector))
        self.vector = vector


register_model(_Row)(lambda manager, row: models.PrimitiveModel(manager, row, row.vector))


def _by_row(vector: ir.VectorType | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defines an operation on tiles, and on tuples of addresses, by what it does to one row."""

    def result(*arguments: Any) -> Any:
        rows = max((len(each) for each in arguments if isinstance(each, types.UniTuple)), default=1)
        return types.UniTuple(_Row(vector), rows) if vector else types.void

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def emit_rows(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value | None:
            columns = [cgutils.unpack_tuple(builder, a) if isinstance(a.type, ir.ArrayType) else [a] for a in arguments]
            count = max(map(len, columns))
            rows = [emit(builder, *(column[row % len(column)] for column in columns)) for row in range(count)]
            return cgutils.pack_array(builder, rows) if vector else None

        emit_rows.__name__ = emit.__name__
        return primitive(result)(emit_rows)

    return define


def _load(builder: ir.IRBuilder, kind: ir.Type, address: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.load(builder.inttoptr(builder.add(address, offset), kind.as_pointer()), align=2)


def _take(builder: ir.IRBuilder, lanes: range | list[int], *vectors: ir.Value) -> ir.Value:
    """These lanes of one vector, or of two laid end to end."""
    return builder.shuffle_vector(vectors[0], vectors[-1], ir.VectorType(I32, len(lanes))(list(lanes)))


def _splat(builder: ir.IRBuilder, number: ir.Value, lanes: int = LANES) -> ir.Value:
    return _take(builder, [0] * lanes, builder.insert_element(ir.VectorType(number.type, 1)(None), number, I32(0)))


@_by_row(FLOATS)
def zeros(builder: ir.IRBuilder, like: ir.Value) -> ir.Value:
    return FLOATS(None)


@_by_row(SUMS)
def integer_zeros(builder: ir.IRBuilder, like: ir.Value) -> ir.Value:
    return SUMS(None)


@_by_row(FLOATS)
def load(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
    return _load(builder, FLOATS, address, offset)


@_by_row(FLOATS)
def load_int16(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.sitofp(_load(builder, SHORTS, address, offset), FLOATS)


@_by_row(FLOATS)
def load_bfloat16(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(_load(builder, SHORTS, address, offset), SUMS), SUMS(16)), FLOATS)


@_by_row(PAIRS)
def load_shifted(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value, *shifts: ir.Value) -> ir.Value:
    """Signed 16-bit words, shifted left and then right."""
    left, right = (_splat(builder, builder.trunc(shift, PAIRS.element), PAIRS.count) for shift in shifts)
    return builder.ashr(builder.shl(_load(builder, PAIRS, address, offset), left), right)


@_by_row(FLOATS)
def spread(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
    """One float in every lane."""
    return _splat(builder, _load(builder, FLOATS.element, address, offset))


@_by_row(PAIRS)
def spread_pair(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
    """The same two int16 in every lane."""
    return builder.bitcast(_splat(builder, _load(builder, I32, address, offset)), PAIRS)


@_by_row(SUMS)
def add_integer(builder: ir.IRBuilder, total: ir.Value, address: ir.Value, offset: ir.Value) -> ir.Value:
    """The same int32 to every lane."""
    return builder.add(total, _splat(builder, _load(builder, I32, address, offset)))


@_by_row(None)
def store(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value, row: ir.Value) -> None:
    builder.store(row, builder.inttoptr(builder.add(address, offset), FLOATS.as_pointer()), align=4)


@_by_row(FLOATS)
def to_floats(builder: ir.IRBuilder, row: ir.Value) -> ir.Value:
    return builder.sitofp(row, FLOATS)


@_by_row(FLOATS)
def multiply(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.fmul(x, y)


@_by_row(FLOATS)
def add_product(builder: ir.IRBuilder, total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, total)


@_by_row(SUMS)
def add_pair_products(builder: ir.IRBuilder, total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """In each lane, total + x0 * y0 + x1 * y1. x86 has an instruction for it, which LLVM does not reliably find."""
    if "+avx512bw" in FEATURES:
        return builder.add(total, call(builder, "llvm.x86.avx512.pmaddw.d.512", SUMS, x, y))
    if "+avx2" in FEATURES:
        half = ir.VectorType(I32, LANES // 2)
        halves = []
        for lanes in (range(LANES // 2), range(LANES // 2, LANES)):
            pairs = range(2 * lanes.start, 2 * lanes.stop)
            products = call(builder, "llvm.x86.avx2.pmadd.wd", half, _take(builder, pairs, x), _take(builder, pairs, y))
            added = builder.add(_take(builder, lanes, total), products)
            # An empty instruction hides the sum from LLVM, which would regroup the additions and spill registers.
            halves.append(builder.asm(ir.FunctionType(half, [half]), "", "=x,0", [added], side_effect=False))
        return _take(builder, range(LANES), *halves)
    for lanes in (range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)):
        total = builder.add(total, builder.mul(*(builder.sext(_take(builder, lanes, each), SUMS) for each in (x, y))))
    return total


def in_tiles(work: Callable[..., None]) -> Callable[..., None]:
    """From a kernel for one tile's inputs and outputs, makes one for any number of rows."""

    def on_rows(inputs: NDArray[np.int64], outputs: NDArray[np.int64], *rest: int) -> None:
        while len(inputs) >= ROWS:
            work(first(inputs, ROWS), first(outputs, ROWS), *rest)
            inputs, outputs = inputs[ROWS:], outputs[ROWS:]
        if len(inputs) >= 4:
            work(first(inputs, 4), first(outputs, 4), *rest)
            inputs, outputs = inputs[4:], outputs[4:]
        if len(inputs) >= 2:
            work(first(inputs, 2), first(outputs, 2), *rest)
            inputs, outputs = inputs[2:], outputs[2:]
        if len(inputs):
            work((inputs[0],), (outputs[0],), *rest)

    return kernel(on_rows)
