"""The experts' activation."""

import triton.language as tl

from moeforge.triton_ops.launching import jit


@jit
def swiglu(both: tl.tensor) -> tl.tensor:
    """Along the last axis, of length 2, lie the gate and then the value that it opens."""
    gate, up = tl.split(both)
    return tl.fdiv(gate, 1 + tl.exp(-gate)) * up


@jit
def gate_and_up_rows(expert: tl.tensor, first: tl.tensor, count: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """`count` rows of an expert's gate_up matrix: gate and up in turn, for the channels from `first` on."""
    lane = tl.arange(0, count)
    return (2 * expert + lane % 2) * width + tl.minimum(first + lane // 2, width - 1)
