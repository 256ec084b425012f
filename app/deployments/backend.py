"""The ingress's side of the calls to one model's deployment."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, cast

from ray import serve
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from app.deployments.batching import IngressBatcher
from app.deployments.ray_patches import report_demand
from app.deployments.streaming import Inbox
from app.errors import (
    ModelFault,
    ModelIdentityMismatch,
    ModelUnavailable,
    ReplicaLost,
    RoundhouseError,
    StreamPaused,
)
from app.gateway.backend import OnRelease, OnStart
from app.messages import (
    Accepted,
    Delta,
    EncoderRequest,
    GenerateRequest,
    Result,
    Started,
    UnaryRequest,
)
from app.registry.state import ModelState

logger = logging.getLogger("ray.serve")
_RESEND_WAIT_S = 0.01
_MAX_SEND_FAILURES = 3
MAX_UNREAD_DELTAS = 1024  # of one stream, after which it is paused until its client has read them


class _Ending(Enum):
    """How a call can end, other than with an error."""

    FINISHED = auto()
    NOT_TAKEN = auto()  # no replica has begun it, so it is sent again
    SEND_FAILED = auto()  # the same, but the request itself may be the cause


class _Call:
    """One call to a replica. Its items come from Serve's response and, for a generation, from the inbox."""

    def __init__(self, model: str, deployment: str | None, on_release: OnRelease | None = None) -> None:
        self.deployment = deployment
        self.replica: str | None = None  # once one has accepted it
        self.items = asyncio.Queue[Any]()  # the last is an `_Ending` or an error
        self._model, self._on_release = model, on_release
        self._response: Any = None
        self._is_resumable = self._has_ended = False

    def start(self, response: Any) -> None:
        self._response = response
        self._reader = asyncio.create_task(self._read())

    def receive(self, item: Any) -> None:
        if self._has_ended or item is None:  # see `GeneratingReplica.generate`
            return
        if isinstance(item, RoundhouseError):
            self._end(item)
            return
        if isinstance(item, Accepted):
            self.replica = item.replica
        elif isinstance(item, Started):
            self._is_resumable = bool(item.fingerprint)
        self.items.put_nowait(item)
        if self._is_resumable and self.items.qsize() > MAX_UNREAD_DELTAS:
            self.cancel(StreamPaused("The client reads too slowly."))

    def cancel(self, ending: _Ending | RoundhouseError) -> None:
        """Stop the replica's work, unless the call has ended. The items so far can still be read."""
        if not self._has_ended:
            self._end(ending)
            if self._response is None:
                return
            # Serve ignores a cancellation between a replica's acceptance and the reader's next step. So the
            # reader takes that step first, and its own cancellation then reaches the replica.
            asyncio.get_running_loop().call_soon(self._reader.cancel)
            with suppress(BackPressureError, DeploymentUnavailableError):  # it never left the handle
                self._response.cancel()

    def _end(self, ending: _Ending | RoundhouseError) -> None:
        """End the call. After an error the request keeps its slot, as it may be sent again."""
        frees_slot = ending is _Ending.FINISHED or isinstance(ending, StreamPaused)
        if self._on_release and frees_slot and not self._has_ended:
            self._on_release()
        self._has_ended = True
        self.items.put_nowait(ending)

    async def _read(self) -> None:
        """Receive the items of Serve's response, with Ray's errors translated into ours."""
        name = self._model
        try:
            async for item in self._response:
                self.receive(item)
            self._end(_Ending.FINISHED)
        except BackPressureError:
            # The queue found a slot, but Ray also counts the requests on their way to a free slot.
            self._end(_Ending.NOT_TAKEN)
        except DeploymentUnavailableError:
            self._end(ModelUnavailable(f"Model '{name}' failed to load; /status has the cause."))
        except (RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError):
            self._end(ReplicaLost(f"The replica of '{name}' died with this request."))
        except Exception:
            if not self._has_ended:
                logger.exception("A call to '%s' failed.", name)
                self._end(_fault(name) if self.replica else _Ending.SEND_FAILED)


def _fault(name: str) -> ModelFault:
    return ModelFault(f"Model '{name}' failed. The server's log has the cause.")


class RayBackend:
    """A `Backend` that calls a model's deployment through its Ray Serve handle.

    When another deployment takes over, the streams that have started stay with theirs.
    """

    def __init__(self, name: str, inbox: Inbox, state: ModelState, demand: Callable[[], int]) -> None:
        """`demand` gives the number of requests that the autoscaler is to count."""
        self._name, self._inbox, self._state, self._demand = name, inbox, state, demand
        self._handles: dict[str, DeploymentHandle[Any]] = {}  # by deployment
        self._batcher = IngressBatcher(partial(self._call, "encode"))
        self._calls: dict[_Call, None] = {}  # oldest first
        self.update(state)

    def update(self, state: ModelState) -> None:
        """Give up the calls to replicas that are gone. One that hangs or is cut off would never end them."""
        before, self._state = self._state, state
        gone, usable = before.replica_ids - state.replica_ids, state.deployments
        self._handles = {name: self._handles.get(name) or self._connect(name) for name in usable}
        for call in self._calls:
            is_replaced = call.deployment == before.deployment != state.deployment
            if call.replica is None and (is_replaced or call.deployment not in (None, *usable)):
                # Its target has the old version's fingerprint and adapter.
                call.cancel(ModelIdentityMismatch(f"'{self._name}' was replaced while the request waited."))
            elif call.replica is None and gone:  # it may be on its way there
                call.cancel(_Ending.NOT_TAKEN)
            elif call.replica in gone:
                call.cancel(ReplicaLost(f"The replica of '{self._name}' stopped answering."))

    def _connect(self, deployment: str) -> DeploymentHandle[Any]:
        handle = serve.get_deployment_handle(deployment, _check_exists=False).options(stream=True)
        report_demand(handle, lambda: self._demand() if deployment == self._state.deployment else 0)
        return handle

    async def generate(
        self, request: GenerateRequest, on_release: OnRelease
    ) -> AsyncGenerator[Started | Delta]:
        async with aclosing(
            self._stream("generate", request, on_release, request.target.deployment)
        ) as items:
            accepted = await anext(items)
            async for item in items:
                yield replace(item, deployment=accepted.deployment) if isinstance(item, Started) else item

    async def call(self, request: UnaryRequest[Result], on_start: OnStart) -> Result:
        if not isinstance(request, EncoderRequest):
            return cast(Result, await self._call("call", request, on_start))
        return cast(Result, await self._batcher.submit(request, on_start, self._state.replicas))

    async def _call(self, method: str, argument: Any, on_start: OnStart) -> Any:
        async with aclosing(self._stream(method, argument)) as items:
            await anext(items)  # Accepted
            on_start()
            [result] = [item async for item in items]
        return result

    async def _stream(
        self, method: str, argument: Any, on_release: OnRelease | None = None, pinned: str | None = None
    ) -> AsyncGenerator[Any]:
        """Yield the items of a replica's method, and raise those that are errors.

        The call goes to the `pinned` deployment while that exists. While the model has none, it waits.
        """
        send_failures = 0
        while True:
            call = _Call(
                self._name, pinned if pinned in self._handles else self._state.deployment, on_release
            )
            with self._inbox.open_stream(call.receive) as address:
                arguments = [argument, address] if method == "generate" else [argument]
                if call.deployment in self._handles:
                    call.start(getattr(self._handles[call.deployment], method).remote(*arguments))
                self._calls[call] = None
                try:
                    while not isinstance(item := await call.items.get(), _Ending):
                        if isinstance(item, RoundhouseError):
                            raise item
                        yield item
                finally:
                    del self._calls[call]
                    call.cancel(_Ending.FINISHED)
            if item is _Ending.FINISHED:
                return
            send_failures += item is _Ending.SEND_FAILED
            if send_failures == _MAX_SEND_FAILURES:
                raise _fault(self._name)
            await asyncio.sleep(_RESEND_WAIT_S)
