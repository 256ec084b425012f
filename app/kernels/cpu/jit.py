"""How the CPU kernels are compiled, and the few things they need that Numba's Python lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from app.sources import cache_folder, fingerprint

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Any])
Emit: TypeAlias = Callable[[Any, ir.IRBuilder, Any, Any], Any]  # (context, builder, signature, arguments)

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_TABLE = types.float32[:, ::1]

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8  # floats in a vector; on Arm, LLVM uses two registers for one

# Numba only notices a change to a function's own file, and kernels call across files.
numba.config.CACHE_DIR = str(  # type: ignore[attr-defined]
    cache_folder("kernels") / fingerprint(Path(__file__).parent.glob("*.py"))
)

# Sums may be reordered, to vectorise them, but NaN must come through: it is how a broken adapter is caught.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return cast(Function, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))


def inner(function: Function, **options: Any) -> Function:
    """Compile a function that only kernels call. It cannot allocate, so threads share no reference counts."""
    bare: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**_OPTIONS | bare | options)(function))


def instruction(signature: Any) -> Callable[[Emit], Any]:
    """Make a function of this signature, for use in kernels, from code that emits its LLVM IR."""

    def define(emit: Emit) -> Any:
        typers: list[Callable[..., Any]] = [
            lambda typing: (signature, emit),
            lambda typing, a: (signature, emit),
            lambda typing, a, b: (signature, emit),
        ]
        return intrinsic(typers[len(signature.args)])

    return define


@instruction(types.void())
def use_widest_vectors(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    """For the loops of the calling function. Left alone, LLVM uses only half of an AVX-512 register."""
    set.add(
        builder.function.attributes, f'"prefer-vector-width"="{32 * LANES}"'
    )  # llvmlite's own add refuses it


def scratch(capacity: int) -> Any:
    """`scratch(capacity)(rows, columns)` gives a kernel an array of floats on its own stack."""

    @instruction(_TABLE(types.int64, types.int64))
    def reserve(context: Any, builder: ir.IRBuilder, signature: Any, shape: Any) -> Any:
        memory = cgutils.alloca_once(builder, F32, size=capacity)
        memory.align = 64
        return _table(context, builder, memory, *shape)

    return reserve


@instruction(_TABLE(types.int64, types.int64))
def row_at(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
    """`row_at(address, columns)` views memory as an array of one row."""
    return _table(context, builder, builder.inttoptr(arguments[0], F32.as_pointer()), I64(1), arguments[1])


def _table(context: Any, builder: ir.IRBuilder, memory: ir.Value, rows: ir.Value, columns: ir.Value) -> Any:
    array = context.make_array(_TABLE)(context, builder)
    strides = [builder.mul(columns, I64(4)), I64(4)]
    context.populate_array(
        array, data=memory, shape=[rows, columns], strides=strides, itemsize=4, meminfo=None
    )
    return array._getvalue()
