"""An ingress replica's calls to the registry's deployment."""

import asyncio
from contextlib import suppress
from typing import Any, cast

from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app.deployments.registry import POLL_TIMEOUT_S
from app.errors import ModelUnavailable, RoundhouseError
from app.gateway.turns import Turns
from app.registry.keys import Caller, current_caller
from app.registry.responses import StoredResponse

_POLL_STEPS = 30
_CALLS_PER_CALLER, _CALLS_OF_ALL_CALLERS = 4, 16  # which leaves half of the registry's threads to the rest


class RegistryConnection:
    """Calls the registry. While it is not answering polls, every other call fails at once.

    Serve would hold those calls until it had a new replica.
    """

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._is_down = False
        self._timeouts: set[asyncio.Timeout] = set()  # of the calls in flight
        self._turns = Turns(_CALLS_PER_CALLER, _CALLS_OF_ALL_CALLERS)
        self._admin_turns = Turns(2 * _CALLS_PER_CALLER)

    async def poll(self, method: str, *args: Any) -> Any:
        """Make a call that the registry answers at once, and so find out whether it is up."""
        watchdog = asyncio.create_task(_expire_in_steps(own_timeout := asyncio.timeout(None)))
        try:
            result = await self._call(method, args, own_timeout)
        except ModelUnavailable:
            self._is_down = True
            for timeout in self._timeouts:
                with suppress(RuntimeError):  # it has expired already
                    timeout.reschedule(0)
            raise
        finally:
            watchdog.cancel()
        self._is_down = False
        return result

    async def call(self, method: str, *args: Any, timeout_s: float | None = 30) -> Any:
        if self._is_down:
            raise _unavailable()
        self._timeouts.add(timeout := asyncio.timeout(timeout_s))
        try:
            return await self._call(method, args, timeout)
        finally:
            self._timeouts.remove(timeout)

    async def call_for(self, caller: Caller | None, method: str, *args: Any, timeout_s: float | None) -> Any:
        """Make a call in a caller's turn, so that no flood delays another key, a poll or a change.

        None stands for the server's own work, which does not wait.
        """
        if caller is None:
            return await self.call(method, *args, timeout_s=timeout_s)
        async with (self._admin_turns if caller.is_admin else self._turns).take(caller.id):
            return await self.call(method, *args, timeout_s=timeout_s)

    async def _call(self, method: str, args: tuple[Any, ...], timeout: asyncio.Timeout) -> Any:
        try:
            async with timeout:
                result = await getattr(self._handle, method).remote(*args)
        except (RayError, TimeoutError) as error:
            raise _unavailable() from error
        if isinstance(result, RoundhouseError):
            raise result
        return result


async def _expire_in_steps(timeout: asyncio.Timeout) -> None:
    """End a poll that takes too long. Each step waits for our loop, so the registry is not blamed for it."""
    for _ in range(_POLL_STEPS):
        await asyncio.sleep(POLL_TIMEOUT_S / _POLL_STEPS)
    timeout.reschedule(0)


def _unavailable() -> ModelUnavailable:
    return ModelUnavailable("The registry is restarting. Send the request again.")


class RegistryResponses:
    """The `ResponseStoreClient` of an ingress replica."""

    def __init__(self, registry: RegistryConnection) -> None:
        self._registry = registry

    async def put(self, owner: str, stored: StoredResponse) -> bool:
        return bool(await self._call("put", owner, stored))

    async def get(self, owner: str, response_id: str) -> StoredResponse | None:
        return cast(StoredResponse | None, await self._call("get", owner, response_id))

    async def get_items(self, owner: str, item_ids: list[str]) -> dict[str, bytes]:
        return dict(await self._call("get_items", owner, item_ids))

    async def delete(self, owner: str, response_id: str) -> bool:
        return bool(await self._call("delete", owner, response_id))

    async def _call(self, *args: Any) -> Any:
        return await self._registry.call_for(current_caller.get(), "responses", *args, timeout_s=5)
