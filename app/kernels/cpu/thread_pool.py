"""A work-stealing thread pool for the CPU kernels.

A step is hundreds of jobs of some tens of microseconds, on cores that Ray's processes also use. OpenMP ends
each job with a barrier, which waits even for threads that the system is not running. Here a job ends when its
tasks do: each thread runs its own range of tasks, and then steals those that the others have not started.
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

from app.kernels.cpu.jit import I64, Ints, call_function, kernel, llvm_intrinsic, subroutine

# `state` has a row for each thread, and a last row for the job. Rows lie on separate cache lines.
UNCLAIMED, RANGE_END = range(2)  # the columns of a thread's row
ENTRY, ARGUMENTS, UNFINISHED, SLEEPERS, WAKE_FD, PIPE_BYTE, RESTING = range(7)  # and of the job's

SPIN_COUNT = 4000  # how often an idle worker yields the CPU before it sleeps: a few milliseconds

_TASK = ir.FunctionType(ir.VoidType(), [I64, I64])  # (index, address of the arguments)

_yield: Any = types.ExternalFunction("sched_yield", types.int32())
_read: Any = types.ExternalFunction("read", types.intp(types.int32, types.intp, types.intp))
_write: Any = types.ExternalFunction("write", types.intp(types.int32, types.intp, types.intp))


class ThreadPool:
    """A pool of `threads` threads, counting the caller's. One caller at a time may use its `state`."""

    def __init__(self, threads: int) -> None:
        self.state: Ints = np.zeros((threads + 1, 16), np.int64)
        sleep_fd, wake_fd = os.pipe()
        self.state[-1, WAKE_FD] = wake_fd
        weakref.finalize(self, os.close, wake_fd)  # the workers then read EOF, and exit
        for worker_id in range(1, threads):
            args = self.state, worker_id, os.dup(sleep_fd)
            threading.Thread(target=_worker_main, args=args, daemon=True).start()
        os.close(sleep_fd)

    def rest(self) -> None:
        """Make the workers sleep until the next job, without spinning first."""
        self.state[-1, RESTING] = 1


def _worker_main(state: Ints, worker_id: int, sleep_fd: int) -> None:
    _worker_loop(state, worker_id, sleep_fd)
    os.close(sleep_fd)


def parallel(task: Callable[..., None]) -> Any:
    """Turn `task(index, *arguments)` into `job(state, count, arguments)`, which runs it for each index."""
    compiled: Any = subroutine(task)

    def job(typing: Any, state: Any, count: Any, arguments: Any) -> Any:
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
            run = types.void(state, types.int64, types.int64, types.int64)
            context.compile_internal(builder, _run_job, run, [*values[:2], *addresses])

        return types.void(state, types.int64, arguments), emit

    return intrinsic(job)


@llvm_intrinsic(types.int64(types.int64, types.int64))
def _atomic_add(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    """Add atomically to the integer at an address, and return its previous value."""
    return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), values[1], "acq_rel")


@llvm_intrinsic(types.void(types.int64, types.int64))
def _atomic_store(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    builder.store_atomic(values[1], builder.inttoptr(values[0], I64.as_pointer()), "release", 8)


@llvm_intrinsic(types.int64(types.int64))
def _atomic_load(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)


@subroutine
def _address(state: Ints, row: int, column: int) -> int:
    return int(np.int64(state.ctypes.data) + 8 * (row * state.shape[1] + column))


@subroutine
def _run_tasks(state: Ints, worker_id: int) -> bool:
    """Run tasks until none is left to claim, and return whether there were any."""
    job = threads = len(state) - 1
    done = 0
    for offset in range(threads):
        owner = (worker_id + offset) % threads
        unclaimed = _address(state, owner, UNCLAIMED)
        while _atomic_load(unclaimed) > 0:
            remaining = _atomic_add(unclaimed, -1)
            if remaining > 0:  # the job cannot end before this task does, so `state` is stable
                call_function(state[job, ENTRY], (state[owner, RANGE_END] - remaining, state[job, ARGUMENTS]))
                done += 1
    if done:
        _atomic_add(_address(state, job, UNFINISHED), -done)
    return done > 0


def _run_job(state: Ints, count: int, entry: int, arguments: int) -> None:
    """Divide `count` tasks among the threads, wake the sleeping ones, and work until all tasks are done."""
    if count == 1:
        call_function(entry, (0, arguments))
        return
    job = threads = len(state) - 1
    state[job, ENTRY], state[job, ARGUMENTS], state[job, UNFINISHED] = entry, arguments, count
    state[job, RESTING] = 0
    for worker_id in range(threads):
        state[worker_id, RANGE_END] = end = count * (worker_id + 1) // threads
        _atomic_store(_address(state, worker_id, UNCLAIMED), end - count * worker_id // threads)
    while _atomic_load(_address(state, job, SLEEPERS)) > 0:
        _atomic_add(_address(state, job, SLEEPERS), -1)
        _write(state[job, WAKE_FD], _address(state, job, PIPE_BYTE), 1)
    _run_tasks(state, 0)
    while _atomic_load(_address(state, job, UNFINISHED)) > 0:
        _yield()


@kernel
def _worker_loop(state: Ints, worker_id: int, sleep_fd: int) -> None:
    """Run tasks as they come. Sleep on the pipe when idle, and return once it is closed."""
    job = len(state) - 1
    while True:
        idle = 0
        while idle < SPIN_COUNT and not _atomic_load(_address(state, job, RESTING)):
            idle = 0 if _run_tasks(state, worker_id) else idle + 1
            _yield()
        _atomic_add(_address(state, job, SLEEPERS), 1)
        if _read(sleep_fd, _address(state, job, PIPE_BYTE), 1) == 0:
            return
