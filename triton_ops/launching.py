"""How every kernel is declared and launched, and the tile arithmetic that they share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moeforge.triton_ops.interpreter import mend_loop_bounds

Function = TypeVar("Function", bound=Callable[..., Any])

INTERPRETED: bool = triton.knobs.runtime.interpret  # by TRITON_INTERPRET=1, on the CPU
HOPPER = 90
ROW_TILE_ELEMENTS = 2048  # of kernels that treat each token by itself: 16 for each thread of four warps

if INTERPRETED:
    mend_loop_bounds()


def jit(function: Function) -> Function:
    """`tokens` may take any value without a new compilation."""
    return cast(Function, triton.jit(function, do_not_specialize=["tokens"]))


@functools.cache
def capability() -> int:
    """89 for 8.9, and 0 under the interpreter."""
    return 0 if INTERPRETED else int(triton.runtime.driver.active.get_current_target().arch)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """From Hopper on, a kernel starts while the one before it still runs. So each must call `await_inputs`."""
    overlap = capability() >= HOPPER
    kernel[grid](
        *map(_with_constants, arguments), **constants, overlap=overlap, launch_pdl=overlap, enable_fp_fusion=True
    )


def _with_constants(argument: Any) -> object:
    """The numbers in a named tuple are known to the compiler, like the arguments that are marked `tl.constexpr`.

    No field may be named `values` or `type`, which Triton's own tuples use.
    """
    if not isinstance(argument, tuple):
        return argument
    fields = (tl.constexpr(field) if isinstance(field, int | float) else field for field in argument)
    return cast(Any, argument)._make(fields)


@jit
def await_inputs(overlap: tl.constexpr) -> None:
    """Waits for the kernel before this one to finish, and then lets the next one start.

    Until then a program must write nothing that the kernel before it uses, and read nothing that it writes.
    Any earlier kernel has finished.
    """
    if overlap:
        gdc_wait()
        gdc_launch_dependents()


@jit
def prefetch(pointers: tl.tensor, overlap: tl.constexpr) -> None:
    """Brings those lines into the L2 cache, where a load after `await_inputs` finds them sooner."""
    if overlap:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


def padded(size: int) -> int:
    """The next power of two, which each side of a tile must be."""
    return 1 << (size - 1).bit_length()


padded_constant = triton.constexpr_function(padded)  # for use inside a kernel


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def token_tile(elements_per_token: int) -> int:
    """How many tokens one program takes: one, unless they are very narrow."""
    return max(1, ROW_TILE_ELEMENTS // padded(elements_per_token))
