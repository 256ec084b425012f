"""Batches small requests to an encoder, so that many of them cost one Ray call."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from ray import serve

from app.errors import RoundhouseError
from app.gateway.backend import OnStart
from app.messages import (
    ClassifyPairsRequest,
    ClassifyRequest,
    EmbedRequest,
    RerankRequest,
    SparseEmbedRequest,
    UnaryRequest,
)

Request = UnaryRequest[Any]
Outcome = Any  # a request's result, or a RoundhouseError
Send = Callable[[list[Request], OnStart], Coroutine[Any, Any, list[Outcome]]]

# The ingress has no tokenizer, so it estimates a request's size in rough units of 64 tokens.
_TOKENS_PER_UNIT, _CHARACTERS_PER_TOKEN = 64, 4
_BATCH_UNITS = 64
_MAX_BATCHED_UNITS = 16  # a larger request is sent alone
_BATCHES_PER_REPLICA = 3  # one runs while the next is on its way there, and the last is on its way back


@dataclass
class _PendingCall:
    request: Request
    on_start: OnStart
    units: int
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)  # answered or cancelled


class IngressBatcher:
    """Batches whatever is queued, without waiting for more.

    Requests queue up only while the allowed number of batches is in flight.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._queues: dict[int, Callable[[_PendingCall], Awaitable[Outcome]]] = {}

    async def submit(self, request: Request, on_start: OnStart, replicas: int) -> Any:
        caller = _PendingCall(request, on_start, _estimate_units(request))
        if caller.units > _MAX_BATCHED_UNITS:  # it would hold up the rest of its batch
            [outcome] = await self._send([request], on_start)
        else:
            try:
                outcome = await self._queue(max(replicas, 1))(caller)
            finally:
                caller.done.set_result(None)
        if isinstance(outcome, RoundhouseError):
            raise outcome
        return outcome

    def _queue(self, replicas: int) -> Callable[[_PendingCall], Awaitable[Outcome]]:
        """The queue for this number of replicas. Each has its own, as `serve.batch` fixes its concurrency."""
        if replicas not in self._queues:

            @serve.batch(
                max_batch_size=_BATCH_UNITS,
                batch_size_fn=lambda callers: sum(caller.units for caller in callers),
                batch_wait_timeout_s=0,
                max_concurrent_batches=_BATCHES_PER_REPLICA * replicas,
            )
            async def batch(callers: list[_PendingCall]) -> list[Outcome]:
                return await self._send_batch(callers)

            self._queues[replicas] = batch
        return self._queues[replicas]

    async def _send_batch(self, callers: list[_PendingCall]) -> list[Outcome]:
        """Send a batch, and cancel it if all its requests are cancelled."""

        def on_start() -> None:
            for caller in callers:
                caller.on_start()

        call = asyncio.create_task(self._send([caller.request for caller in callers], on_start))
        all_done: asyncio.Future[Any] = asyncio.gather(*(caller.done for caller in callers))
        await asyncio.wait([call, all_done], return_when=asyncio.FIRST_COMPLETED)
        if call.cancel():
            return [RoundhouseError("Every caller has left.")] * len(callers)
        return call.result()


def _estimate_units(request: Request) -> int:
    match request:
        case EmbedRequest(_, inputs) | SparseEmbedRequest(_, inputs):
            sizes = [len(item) * (1 if isinstance(item, str) else _CHARACTERS_PER_TOKEN) for item in inputs]
        case RerankRequest() | ClassifyPairsRequest():
            sizes = [len(query) + len(document) for query, document in request.pairs]
        case ClassifyRequest(_, texts):
            sizes = [len(text) for text in texts]
    return 1 + sum(size // _CHARACTERS_PER_TOKEN + 2 for size in sizes) // _TOKENS_PER_UNIT
