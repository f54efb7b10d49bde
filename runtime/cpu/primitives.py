"""What the kernels need and Numba lacks: raw memory, atomic counters, and a way to define more."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Scalar = TypeVar("Scalar", bound=np.generic)

I32 = ir.IntType(32)
OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True}  # a division is not checked for zero
SOURCES = xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

# Wraps a constant argument, for which Numba would otherwise compile the callee once more.
integer = cast(Callable[[Any], int], np.int64)


def kernel(function: Function, *, inline: bool = False, no_nan: bool = False) -> Function:
    """Compiles a function for other kernels to call. It may reorder a sum, but a NaN stays a NaN."""
    liberties = {"reassoc", "contract", "nsz"} | ({"nnan"} if no_nan else set())
    options: dict[str, Any] = {
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
        "fastmath": liberties,
        "forceinline": inline,
    }
    return cast(Function, numba.njit(**OPTIONS | options)(function))


def entry_point(function: Function) -> Function:
    """Compiles a function for Python to call, and caches it on disk. Its closure should hold `SOURCES`."""
    compiled = numba.njit(**OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder can be written, so each process compiles for itself
        compiled.enable_caching()
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """A kernel that is compiled into each caller, with the caller's constants."""
    return kernel(function, inline=True)


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function that emits LLVM IR callable from kernels. `result` maps its arguments' types to its own."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
            if signature.return_type == types.void:
                return context.get_dummy_value()
            return value

        def typed(_: Any, *arguments: Any) -> Any:
            return result(*arguments)(types.StarArgTuple.from_types(arguments)), lower

        typed.__name__ = typed.__qualname__ = emit.__name__
        return cast(Callable[..., Any], intrinsic(typed))

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@primitive(lambda _: types.voidptr)
def _pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, cgutils.voidptr_t)


@inlined
def array_at(address: int, length: int, dtype: type[Scalar]) -> NDArray[Scalar]:
    array: NDArray[Scalar] = carray(_pointer(address), length, dtype)
    return array


@primitive(lambda _: types.void)
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Starts to read a cache line. Any address will do."""
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, cgutils.voidptr_t), read, keep, data)


@primitive(lambda _: types.int64)
def peek(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Reads a counter, and sees all that was written before it was bumped."""
    return builder.load_atomic(builder.inttoptr(address, address.type.as_pointer()), "acquire", 8)


@primitive(lambda *_: types.int64)
def bump(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Adds to a counter, and returns what it was before."""
    return builder.atomic_rmw("add", builder.inttoptr(address, address.type.as_pointer()), amount, "acq_rel")


give_way = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())
