"""The threads that share a kernel's work.

A step is hundreds of jobs of some tens of microseconds, on cores that Ray's processes also want. OpenMP ends
each job with a barrier, which waits for threads that the system is not even running. Here a job is done when
its tasks are: a thread works through its own share, then takes what the others have not begun.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from app.kernels.cpu.jit import I64, Ints, inner, instruction, kernel

# The board has a row for each thread and, last, one for the job. Rows lie on separate cache lines.
UNCLAIMED, SHARE_END = range(2)
ENTRY, ARGUMENTS, UNFINISHED, SLEEPERS, ALARM, SPARE = range(6)

PATIENCE = 4000  # turns that an idle thread offers to the system before it sleeps: a few milliseconds

_TASK = ir.FunctionType(ir.VoidType(), [I64, I64])  # (index, address of the arguments)

_yield: Any = types.ExternalFunction("sched_yield", types.int32())
_read: Any = types.ExternalFunction("read", types.intp(types.int32, types.intp, types.intp))
_write: Any = types.ExternalFunction("write", types.intp(types.int32, types.intp, types.intp))


class Team:
    """`threads` threads, counting the caller's. One caller at a time may run kernels with its `board`."""

    def __init__(self, threads: int) -> None:
        self.board: Ints = np.zeros((threads + 1, 16), np.int64)
        bed, alarm = os.pipe()
        self.board[-1, ALARM] = alarm
        weakref.finalize(self, os.close, alarm)  # the helpers read the end of the pipe, and leave
        for seat in range(1, threads):
            threading.Thread(target=_serve, args=(self.board, seat, os.dup(bed)), daemon=True).start()
        os.close(bed)


def _serve(board: Ints, seat: int, bed: int) -> None:
    _help(board, seat, bed)
    os.close(bed)


def parallel(task: Callable[..., None]) -> Any:
    """Turn `task(index, *arguments)` into `job(board, count, arguments)`, which runs it for each index."""
    compiled: Any = inner(task)

    def job(typing: Any, board: Any, count: Any, arguments: Any) -> Any:
        call: Any = types.Dispatcher(compiled).get_call_type(typing, (types.int64, *arguments), {})

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            stored = cgutils.alloca_once_value(builder, values[2])
            entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
            entry.linkage = "internal"
            body = ir.IRBuilder(entry.append_basic_block())
            loaded = cgutils.unpack_tuple(body, body.load(body.inttoptr(entry.args[1], stored.type)))
            result = compiled.overloads[call.args]
            context.add_linking_libs([result.library])
            context.call_internal_no_propagate(body, result.fndesc, call, [entry.args[0], *loaded])
            body.ret_void()
            addresses = [builder.ptrtoint(entry, I64), builder.ptrtoint(stored, I64)]
            run = types.void(board, types.int64, types.int64, types.int64)
            context.compile_internal(builder, _run, run, [*values[:2], *addresses])

        return types.void(board, types.int64, arguments), emit

    return intrinsic(job)


@instruction(types.int64(types.int64, types.int64))
def _add(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    """Add atomically to the integer at an address, and return what it was."""
    return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), values[1], "acq_rel")


@instruction(types.void(types.int64, types.int64))
def _publish(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    builder.store_atomic(values[1], builder.inttoptr(values[0], I64.as_pointer()), "release", 8)


@instruction(types.int64(types.int64))
def _peek(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)


@instruction(types.void(types.int64, types.UniTuple(types.int64, 2)))
def _call(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), cgutils.unpack_tuple(builder, values[1]))


@inner
def _cell(board: Ints, row: int, column: int) -> int:
    return int(np.int64(board.ctypes.data) + 8 * (row * board.shape[1] + column))


@inner
def _work(board: Ints, seat: int) -> bool:
    """Run tasks until none is left to claim, and say whether there was any."""
    job = threads = len(board) - 1
    done = 0
    for turn in range(threads):
        share = (seat + turn) % threads
        unclaimed = _cell(board, share, UNCLAIMED)
        while _peek(unclaimed) > 0:
            left = _add(unclaimed, -1)
            if left > 0:  # the job cannot end before this task does, so the board holds still
                _call(board[job, ENTRY], (board[share, SHARE_END] - left, board[job, ARGUMENTS]))
                done += 1
    if done:
        _add(_cell(board, job, UNFINISHED), -done)
    return done > 0


def _run(board: Ints, count: int, entry: int, arguments: int) -> None:
    if count == 1:
        _call(entry, (0, arguments))
        return
    job = threads = len(board) - 1
    board[job, ENTRY], board[job, ARGUMENTS], board[job, UNFINISHED] = entry, arguments, count
    for seat in range(threads):
        board[seat, SHARE_END] = count * (seat + 1) // threads
        _publish(_cell(board, seat, UNCLAIMED), board[seat, SHARE_END] - count * seat // threads)
    while _peek(_cell(board, job, SLEEPERS)) > 0:
        _add(_cell(board, job, SLEEPERS), -1)
        _write(board[job, ALARM], _cell(board, job, SPARE), 1)
    _work(board, 0)
    while _peek(_cell(board, job, UNFINISHED)) > 0:
        _yield()


@kernel
def _help(board: Ints, seat: int, bed: int) -> None:
    job = len(board) - 1
    while True:
        idle = 0
        while idle < PATIENCE:
            idle = 0 if _work(board, seat) else idle + 1
            _yield()
        _add(_cell(board, job, SLEEPERS), 1)
        if _read(bed, _cell(board, job, SPARE), 1) == 0:
            return
