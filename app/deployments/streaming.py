"""Carries generations from a replica to an ingress replica, in one message for each engine step.

A message through Serve costs about as much CPU as a token costs the model. So a request's Serve call only
holds its slot, and carries its cancellation and its errors. Its events go into the replica's `Outbox` for
that ingress replica, which sends those of all requests in one message. There, the `Inbox` splits them.
On one node the message goes through a Unix socket, and otherwise in an actor call.
"""

import asyncio
import contextvars
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

import ray
from ray.exceptions import RayError

from app.deployments import unix_socket
from app.deployments.serve_api import replica_actor, sockets_folder
from app.errors import ReplicaLost, RoundhouseError

logger = logging.getLogger("ray.serve")
_CONNECT_TIMEOUT_S = 1.0
Events = list[tuple[int, Any]]  # each with the id of its stream


class InboxAddress(NamedTuple):
    """The two ways to an ingress replica."""

    actor: str
    node: str
    socket: str  # on that node


class StreamAddress(NamedTuple):
    """Where a request's events are to be sent."""

    ingress: InboxAddress
    stream_id: int


class Inbox:
    """An ingress replica's open streams. A process has one."""

    current: ClassVar["Inbox"]

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._receivers: dict[int, Callable[[Any], None]] = {}
        self._stream_ids = itertools.count()
        Inbox.current = self

    async def start(self) -> None:
        self._server, socket = await unix_socket.listen(sockets_folder(), self._split)
        context = ray.get_runtime_context()
        self._address = InboxAddress(context.get_actor_name() or "", context.get_node_id(), socket)

    @contextmanager
    def open_stream(self, receive: Callable[[Any], None]) -> Iterator[StreamAddress]:
        """Yield a new address, whose events go to `receive`. After the block, they are dropped."""
        self._receivers[stream_id := next(self._stream_ids)] = receive
        try:
            yield StreamAddress(self._address, stream_id)
        finally:
            del self._receivers[stream_id]

    def deliver(self, events: Events) -> None:
        """Take a message from any thread. Serve may run our code on another loop than the actor's."""
        self._loop.call_soon_threadsafe(self._split, events)

    def _split(self, events: Events) -> None:
        for stream_id, event in events:
            if receive := self._receivers.get(stream_id):
                receive(event)


def _deliver(_actor: object, events: Events) -> None:
    Inbox.current.deliver(events)


async def _connect(ingress: InboxAddress) -> Callable[[Events], Awaitable[None]]:
    if ingress.node == ray.get_runtime_context().get_node_id():
        with suppress(OSError):  # this replica may be in a container of its own
            return await unix_socket.connect(ingress.socket)
    actor = await asyncio.to_thread(replica_actor, ingress.actor)
    return partial(actor.__ray_call__.remote, _deliver)


def _shared_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task outside the current request, or Ray would cancel its calls together with that request."""
    return asyncio.create_task(work, context=contextvars.Context())


class Outbox:
    """A replica's events for one ingress replica. One message is in flight at a time, so none overtakes."""

    def __init__(self, ingress: InboxAddress) -> None:
        self._events: Events = []
        self._next_message: asyncio.Future[None] = asyncio.Future()  # done once `_events` have been sent
        self._sender: asyncio.Task[None] | None = None
        self._connecting = _shared_task(self._open(ingress))
        self.is_broken = False

    async def is_open(self) -> bool:
        """Whether the ingress replica can be reached. It cannot be looked up while the head node is down."""
        if not self._connecting.done():
            await asyncio.wait([self._connecting], timeout=_CONNECT_TIMEOUT_S)
        return self._connecting.done() and not self.is_broken

    async def forward(self, stream_id: int, events: AsyncIterator[Any]) -> None:
        """Send a stream's events, and return when the last has arrived."""
        message: asyncio.Future[None] | None = None
        try:
            async for event in events:
                self._check()
                self._events.append((stream_id, event))
                message = self._next_message
                self._sender = self._sender or _shared_task(self._send_all())
        except RoundhouseError:  # it goes through Serve, and must not overtake the events
            await self._wait_for(message)
            raise
        await self._wait_for(message)

    async def _wait_for(self, message: asyncio.Future[None] | None) -> None:
        if message:
            await asyncio.shield(message)
        self._check()

    def _check(self) -> None:
        if self.is_broken:  # some events may be missing, so the ingress must resume from those that it has
            raise ReplicaLost("The replica lost its connection to the ingress.")

    async def _open(self, ingress: InboxAddress) -> None:
        try:
            self._transmit = await _connect(ingress)
        except (RayError, ValueError) as error:
            logger.warning("Streams go through Serve, as the ingress was not found: %r", error)
            self.is_broken = True
        await self._send([])

    async def _send_all(self) -> None:
        while self._events:
            events, message = self._events, self._next_message
            self._events, self._next_message = [], asyncio.Future()
            await self._send(events)
            message.set_result(None)
        self._sender = None

    async def _send(self, events: Events) -> None:
        try:
            if not self.is_broken:
                await self._transmit(events)
        except Exception as error:
            logger.warning("A message did not reach the ingress: %r", error)
            self.is_broken = True


class Outboxes:
    """A replica's outbox for each ingress replica that has called it."""

    def __init__(self) -> None:
        self._outboxes: dict[InboxAddress, Outbox] = {}

    async def find(self, ingress: InboxAddress) -> Outbox | None:
        """Return the open outbox for an ingress replica, or None if there can be none for now."""
        if ingress not in self._outboxes or self._outboxes[ingress].is_broken:
            self._outboxes[ingress] = Outbox(ingress)
        outbox = self._outboxes[ingress]
        return outbox if await outbox.is_open() else None
