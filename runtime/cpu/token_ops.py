"""The instructions that treat each token by itself."""

import numpy as np
from numpy import float32, int32
from numpy.typing import NDArray

from moeforge.runtime.backend import Floats
from moeforge.runtime.cpu.attention import store
from moeforge.runtime.cpu.numerics import clamp, dot, exponentiate, floats, row_address, sigmoid
from moeforge.runtime.cpu.primitives import array_at, kernel
from moeforge.runtime.cpu.products import look_up, round_input
from moeforge.runtime.cpu.program import Op
from moeforge.runtime.cpu.records import Record


@kernel
def run_on_row(instruction: Record, row: int, token: Record, wanted: NDArray[np.int64], scratch: int) -> None:
    op = instruction.op
    out, x, y = floats(instruction.out, row), floats(instruction.a, row), floats(instruction.b, row)
    if op == Op.EMBED:
        look_up(out, instruction, token.id)
    elif op == Op.PICK:
        _copy(out, floats(instruction.a, wanted[row]))
    elif op == Op.COPY:
        _copy(out, x)
    elif op == Op.ADD:
        for i in range(len(out)):
            out[i] = x[i] + y[i]
    elif op == Op.MULTIPLY:
        _multiply(out, x, y)
    elif op == Op.CLIP:
        limit = instruction.limit
        for i in range(len(out)):
            out[i] = clamp(x[i], limit)
    elif op == Op.SIGMOID:
        for i in range(len(out)):
            out[i] = sigmoid(x[i])
    elif op == Op.SWIGLU:
        for i in range(len(out)):
            out[i] = x[i] * sigmoid(x[i]) * y[i]
    elif op == Op.NORM:
        for start in range(0, len(out), len(y)):
            _norm(out[start:], x[start : start + len(y)], y, instruction.epsilon)
    elif op == Op.ROTATE:
        size = instruction.head_size
        cos = array_at(instruction.b.address + 2 * size * token.position, size // 2, float32)
        sin = array_at(instruction.c.address + 2 * size * token.position, size // 2, float32)
        for start in range(0, len(out), size):
            _rotate(out[start:], x[start:], cos, sin)
    elif op == Op.STORE_KEY or op == Op.STORE_VALUE:
        store(instruction, x, token, op == Op.STORE_KEY, scratch)
    elif op == Op.DOT:
        for i in range(len(out)):
            out[i] = dot(x, array_at(instruction.b.address + i * x.nbytes, len(x), float32))
    elif op == Op.ROUTE:
        chosen = array_at(row_address(instruction.b, row), len(out), int32)
        _route(out, chosen, x, instruction.renormalize, array_at(scratch, len(x), float32))
    elif op == Op.MIX:
        _mix(out, instruction.a, row * len(y), y)
    elif op == Op.ROUND:
        round_input(row_address(instruction.out, row), x, instruction.bits, instruction.block)


@kernel
def _copy(out: Floats, x: Floats) -> None:
    for i in range(len(out)):
        out[i] = x[i]


@kernel
def _multiply(out: Floats, x: Floats, y: Floats) -> None:
    if len(y) == 1:
        factor = y[0]
        for i in range(len(out)):
            out[i] = x[i] * factor
    else:
        for i in range(len(out)):
            out[i] = x[i] * y[i]


@kernel
def _norm(out: Floats, x: Floats, gain: Floats, epsilon: float32) -> None:
    factor = float32(1) / np.sqrt(dot(x, x) / float32(len(x)) + epsilon)
    for i in range(len(x)):
        out[i] = x[i] * factor * gain[i]


@kernel
def _rotate(out: Floats, x: Floats, cos: Floats, sin: Floats) -> None:
    upper_out, upper = out[len(cos) :], x[len(cos) :]
    for i in range(len(cos)):
        out[i] = x[i] * cos[i] - upper[i] * sin[i]
    for i in range(len(cos)):
        upper_out[i] = upper[i] * cos[i] + x[i] * sin[i]


@kernel
def _route(shares: Floats, chosen: NDArray[np.int32], logits: Floats, renormalize: int, odds: Floats) -> None:
    _copy(odds, logits)
    total, taken = exponentiate(odds), float32(0)
    for _ in range(len(shares)):
        best = 0
        for expert in range(len(odds)):
            if odds[expert] > odds[best]:
                best = expert
        taken += odds[best]
        odds[best] = -odds[best]

    # In the order of their numbers, as products take them: each expert's rows then stay with one thread.
    rank = 0
    for expert in range(len(odds)):
        if rank < len(shares) and not odds[expert] > 0:  # so that NaN, too, fills every place
            chosen[rank], shares[rank] = expert, -odds[expert] / (taken if renormalize else total)
            rank += 1


@kernel
def _mix(out: Floats, outputs: Record, first_row: int, shares: Floats) -> None:
    _multiply(out, floats(outputs, first_row), shares[:1])
    for rank in range(1, len(shares)):
        output, share = floats(outputs, first_row + rank), shares[rank]
        for i in range(len(out)):
            out[i] += output[i] * share
