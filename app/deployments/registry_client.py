"""The connection from a replica to the registry's controller and storage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import Context
from typing import Any

from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app.controller.controller import REPORT_PERIOD_S, ControllerClient
from app.errors import ModelUnavailable, RoundhouseError
from app.gateway.turns import Turns
from app.registry.changes import SetLoaded, SetModel
from app.registry.keys import Caller
from app.registry.storage import StorageClient

logger = logging.getLogger("ray.serve")
POLL_TIMEOUT_S = 3.0
_POLL_STEPS = 30
_LOAD_GRACE_S = 30  # a model that loads can slow the controller down, which then still makes the change
_CALLS_PER_CALLER, _CALLS_OF_ALL_CALLERS = 4, 16  # which leaves half of storage's threads to the rest
_POLLS = ("snapshot", "report")  # the controller answers these at once, so they show whether it is up


async def poll_registry(call: Callable[[], Awaitable[None]]) -> None:
    """Repeat a call to the registry for ever. The caller keeps serving while the registry restarts."""
    while True:
        await asyncio.sleep(REPORT_PERIOD_S)
        try:
            await call()
        except Exception as error:
            logger.warning("The registry did not answer: %r", error)


class RegistryConnection:
    """Has a client for the controller, and one for storage.

    While the controller does not answer polls, every other call fails at once. Serve would hold those calls
    until it had a new replica.
    """

    def __init__(
        self, handle: DeploymentHandle[Any], get_caller: Callable[[], Caller | None] = lambda: None
    ) -> None:
        self.controller, self.storage = ControllerClient(self._call_controller), StorageClient(self._in_turn)
        self._handle, self._get_caller = handle, get_caller
        self._storage_actor: Any = None
        self._is_down = False
        self._timeouts: dict[asyncio.Timeout, float] = {}  # of the calls in flight, each with its grace
        self._turns = Turns(_CALLS_PER_CALLER, _CALLS_OF_ALL_CALLERS)
        self._admin_turns = Turns(2 * _CALLS_PER_CALLER)

    async def _call_controller(self, method: str, *args: Any) -> Any:
        send = lambda: self._handle.call.remote(method, *args)  # noqa: E731
        if method in _POLLS:
            return await self._poll(send)
        loads_model = any(isinstance(each, SetModel | SetLoaded) for each in args)
        return await self._call(send, _LOAD_GRACE_S if loads_model else 0)

    async def _in_turn(self, *args: Any) -> Any:
        """Call storage in the caller's turn, so that one key's flood delays no other key.

        The server's own calls do not wait. A call runs to its end even if its request is cancelled.
        """
        caller = self._get_caller()
        turns = self._admin_turns if caller and caller.is_admin else self._turns

        async def call() -> Any:
            async with turns.take(caller.id) if caller else nullcontext():
                return await self._call(lambda: self._call_storage(*args))

        return await asyncio.shield(asyncio.create_task(call(), context=Context()))

    async def _call_storage(self, *args: Any) -> Any:
        actor = self._storage_actor = self._storage_actor or await self.controller.storage_actor()
        try:
            return await actor.call.remote(*args)
        except (RayError, asyncio.CancelledError):  # a new controller has new storage
            self._storage_actor = None
            raise

    async def _poll(self, send: Callable[[], Awaitable[Any]]) -> Any:
        watchdog = asyncio.create_task(_expire_in_steps(own_timeout := asyncio.timeout(None)))
        try:
            result = await _result_of(send, own_timeout)
        except ModelUnavailable:
            self._is_down, self._storage_actor = True, None
            for timeout, grace_s in self._timeouts.items():
                if timeout.when() is None:
                    timeout.reschedule(asyncio.get_running_loop().time() + grace_s)
            raise
        finally:
            watchdog.cancel()
        self._is_down = False
        for timeout, grace_s in self._timeouts.items():
            if grace_s and not timeout.expired():
                timeout.reschedule(None)
        return result

    async def _call(self, send: Callable[[], Awaitable[Any]], grace_s: float = 0) -> Any:
        """Wait for a call's result until polls have failed for `grace_s`. Files and models can take long."""
        if self._is_down:
            raise _unavailable()
        self._timeouts[timeout := asyncio.timeout(None)] = grace_s
        try:
            return await _result_of(send, timeout)
        finally:
            del self._timeouts[timeout]


async def _result_of(send: Callable[[], Awaitable[Any]], timeout: asyncio.Timeout) -> Any:
    try:
        async with timeout:
            result = await send()
    except (RayError, TimeoutError) as error:
        raise _unavailable() from error
    if isinstance(result, RoundhouseError):
        raise result
    return result


async def _expire_in_steps(timeout: asyncio.Timeout) -> None:
    """End a poll that takes too long. Counting in steps leaves out the time that our own loop was blocked."""
    for _ in range(_POLL_STEPS):
        await asyncio.sleep(POLL_TIMEOUT_S / _POLL_STEPS)
    timeout.reschedule(0)


def _unavailable() -> ModelUnavailable:
    return ModelUnavailable("The registry is restarting. Send the request again.")
