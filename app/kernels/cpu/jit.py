"""Numba decorators for the CPU kernels, and the LLVM intrinsics that Numba lacks."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from app.sources import cache_entry, fingerprint, hold

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Any])
Emit: TypeAlias = Callable[[Any, ir.IRBuilder, Any, Any], Any]  # (context, builder, signature, arguments)

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_ARRAY_2D = types.float32[:, ::1]

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()  # triple, CPU, features
# The floats in a vector. On Arm, LLVM uses two registers for one.
LANES = 16 if "+avx512f" in TARGET[2].split(",") else 8

# Numba only notices a change to a function's own file, and kernels call across files. Its cache also pickles
# module names, and this package may be imported under more than one.
_CACHE_KEY = fingerprint(Path(__file__).parent.rglob("*.py"), __package__)
_CACHE = hold(cache_entry("kernels", _CACHE_KEY))
numba.config.CACHE_DIR = str(_CACHE)  # type: ignore[attr-defined]

# Sums may be reordered, to vectorise them, but NaN must propagate: that is how a broken adapter is caught.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


class _Locator(UserProvidedCacheLocator):
    """Keeps compiled code under `_CACHE`, where every copy of this source finds it, wherever that lies."""

    def get_cache_path(self) -> str:
        return str(_CACHE / Path(self._py_file).parent.name)


class _CacheFiles(CompileResultCacheImpl):
    _locator_classes = [_Locator]  # noqa: RUF012  (in Numba's other places, code could become stale)


class _OptionalCache(FunctionCache):
    """Numba's cache of one function, except that a failure to save is no error."""

    _impl_class = _CacheFiles

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)  # type: ignore[no-untyped-call]
        except OSError:
            with suppress(OSError):  # the index is saved first, and may name a file that was not
                Path(self._cache_file._index_path).unlink()


def _with_cache(compiled: Any, function: Callable[..., Any]) -> Any:
    with suppress(RuntimeError):  # the folder cannot be written
        compiled._cache = _OptionalCache(function)  # type: ignore[no-untyped-call]
    return compiled


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function that has an `address` and C's calling convention. It is cached on disk."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    _with_cache(compiled, function).compile()
    return compiled


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return cast(Function, _with_cache(numba.njit(nogil=True, **_OPTIONS)(function), function))


def subroutine(function: Function, **options: Any) -> Function:
    """Compile a function that only kernels call. It cannot allocate, so threads share no reference counts."""
    bare: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**_OPTIONS | bare | options)(function))


def llvm_intrinsic(signature: Any) -> Callable[[Emit], Any]:
    """Return a decorator that turns an emitter of LLVM IR into a function that kernels can call."""

    def define(emit: Emit) -> Any:
        typers: list[Callable[..., Any]] = [
            lambda typing: (signature, emit),
            lambda typing, a: (signature, emit),
            lambda typing, a, b: (signature, emit),
        ]
        return intrinsic(typers[len(signature.args)])

    return define


def _call_function(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the function at an address with a tuple of integers: `call_function(address, arguments)`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()
        builder.call(builder.inttoptr(values[0], pointer), cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


call_function: Any = intrinsic(_call_function)


@llvm_intrinsic(types.int64(types.int64))
def integer_at(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
    """Load the 64-bit integer at an address."""
    return builder.load(builder.inttoptr(arguments[0], I64.as_pointer()))


@llvm_intrinsic(types.void())
def use_widest_vectors(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
    """Vectorise the calling function's loops at full width. By default LLVM uses half of AVX-512's."""
    # llvmlite's own `add` rejects this attribute.
    set.add(builder.function.attributes, f'"prefer-vector-width"="{32 * LANES}"')


def stack_array(capacity: int) -> Any:
    """Return a function of `(rows, columns)` that gives a kernel a float32 array on its own stack."""

    @llvm_intrinsic(_ARRAY_2D(types.int64, types.int64))
    def reserve(context: Any, builder: ir.IRBuilder, signature: Any, shape: Any) -> Any:
        memory = cgutils.alloca_once(builder, F32, size=capacity)
        memory.align = 64
        return _make_array(context, builder, memory, *shape)

    return reserve


@llvm_intrinsic(_ARRAY_2D(types.int64, types.int64))
def row_at(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
    """View memory as an array of one row: `row_at(address, columns)`."""
    return _make_array(
        context, builder, builder.inttoptr(arguments[0], F32.as_pointer()), I64(1), arguments[1]
    )


def _make_array(
    context: Any, builder: ir.IRBuilder, memory: ir.Value, rows: ir.Value, columns: ir.Value
) -> Any:
    array = context.make_array(_ARRAY_2D)(context, builder)
    strides = [builder.mul(columns, I64(4)), I64(4)]
    context.populate_array(
        array, data=memory, shape=[rows, columns], strides=strides, itemsize=4, meminfo=None
    )
    return array._getvalue()
