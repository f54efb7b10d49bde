"""Small pieces of arithmetic, written so that LLVM vectorises the loops around them."""

import functools
import math

import numpy as np
from numpy import float32, int16, int32
from numpy.typing import NDArray

from moeforge.runtime.backend import Floats
from moeforge.runtime.cpu.primitives import array_at, inlined, kernel
from moeforge.runtime.cpu.records import Record

EXPONENT_LIMIT = float32(60)  # far enough to vanish beside 1, and short of the slow subnormal numbers
LOG2_E = float32(math.log2(math.e))
POWER_SERIES = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))  # of 2^x
INT16_MAX = float32(32767)
TINY = float32(1e-30)


@inlined
def row_address(operand: Record, row: int) -> int:
    return int(operand.address + row * operand.stride)


@inlined
def floats(operand: Record, row: int) -> Floats:
    return array_at(row_address(operand, row), operand.width, float32)


@inlined
def clamp(x: float32, limit: float32) -> float32:
    return limit if x > limit else -limit if x < -limit else x


@inlined
def exp(x: float32) -> float32:
    power = clamp(x, EXPONENT_LIMIT) * LOG2_E
    whole = np.rint(power)
    series = float32(0)
    for coefficient in POWER_SERIES:
        series = series * (power - whole) + coefficient
    return float32(series * int32((int32(whole) + 127) << 23).view(float32))


@inlined
def sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))


@kernel
def dot(x: Floats, y: Floats) -> float32:
    total = float32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@functools.partial(kernel, no_nan=True)
def _largest(x: Floats) -> float32:
    largest = x[0]
    for i in range(len(x)):
        largest = x[i] if x[i] > largest else largest
    return float32(largest)


@kernel
def exponentiate(x: Floats) -> float32:
    """The first half of a softmax, in place. Returns the sum that is left to divide by."""
    largest, total = _largest(x), float32(0)
    for i in range(len(x)):
        x[i] = exp(x[i] - largest)
        total += x[i]
    return total


@kernel
def round_to_int16(out: NDArray[np.int16], x: Floats, limit: float32) -> float32:
    """To codes of up to `limit`. Returns the scale, which is NaN or infinite if any of `x` is."""
    magnitude = int32(0)  # compared as bits, a NaN is the largest
    for i in range(len(x)):
        magnitude = max(magnitude, int32(float32(x[i]).view(int32) & 0x7FFFFFFF))
    largest = int32(magnitude).view(float32) + TINY
    factor = limit / largest
    for i in range(len(x)):
        out[i] = int16(int32(np.rint(x[i] * factor)))
    return float32(largest / limit)
