"""Reads request messages, within a limit on the memory that they take in all."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from app.errors import InvalidRequest, Overloaded, RequestTimeout, RequestTooLarge, RoundhouseError
from app.gateway.turns import Turns
from app.grpc.errors import grpc_status
from app.protocol.headers import CLIENT_TIMEOUT_S

Context = grpc.aio.ServicerContext[bytes, bytes]
MESSAGES_IN_MEMORY = 4  # of the largest size
_SMALL_BYTES = 2**16  # a message up to this size does not count towards the limit
_PATIENCE_S, _KEYLESS_PATIENCE_S = 5.0, 0.25


class MessageReader:
    """Reads a few messages at a time, because gRPC tells a message's size only once it has all of it.

    A message that takes more than `patience_s` to arrive is given up if others are waiting.
    """

    def __init__(self, per_caller: int = 2, patience_s: float = _PATIENCE_S) -> None:
        self._turns, self._patience_s = Turns(per_caller, MESSAGES_IN_MEMORY), patience_s

    async def read(self, context: Context, caller: str = "") -> bytes | None:
        """Return a call's next message, or None after its last."""
        loop = asyncio.get_running_loop()
        async with self._turns.take(caller):
            deadline, reading = loop.time() + CLIENT_TIMEOUT_S, asyncio.ensure_future(context.read())
            try:
                while (await asyncio.wait([reading], timeout=self._patience_s))[1]:
                    if self._turns.waiting:
                        raise Overloaded("The request arrives too slowly, while others wait to be read.")
                    if loop.time() > deadline:
                        raise RequestTimeout(f"The request did not arrive within {CLIENT_TIMEOUT_S:g} s.")
            finally:
                reading.cancel()
        return data if isinstance(data := reading.result(), bytes) else None


class MessageBudget:
    """Counts the large messages that have been read, until their calls are answered."""

    def __init__(self, max_mib: float) -> None:
        self._free_bytes = MESSAGES_IN_MEMORY * max(64, max_mib) * 2**20

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        size = size if size > _SMALL_BYTES else 0
        if size > self._free_bytes:
            raise Overloaded("The server has too many large requests in memory.")
        self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size


class KeylessServices(grpc.aio.ServerInterceptor):
    """Limits the health and reflection services, which need no key, to one small message at a time."""

    def __init__(self, *names: str) -> None:
        self._readers = {name: MessageReader(1, _KEYLESS_PATIENCE_S) for name in names}

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if not (handler and (reader := self._readers.get(details.method.split("/")[1]))):
            return handler

        async def requests(context: Context) -> AsyncIterator[Any]:
            while (data := await reader.read(context)) is not None:
                if len(data) > _SMALL_BYTES:
                    del data  # the error's traceback would keep it
                    raise RequestTooLarge(f"The request is over the limit of {_SMALL_BYTES // 1024} KiB.")
                yield handler.request_deserializer(data)

        async def handle(_requests: object, context: Context) -> None:
            try:
                if handler.request_streaming:
                    async for reply in handler.stream_stream(requests(context), context):
                        await context.write(reply)
                elif (request := await anext(requests(context), None)) is None:
                    raise InvalidRequest("The call has no request message.")
                elif (
                    reply := await (handler.unary_unary or handler.unary_stream)(request, context)
                ) is not None:
                    await context.write(reply)
            except RoundhouseError as error:
                await context.abort(*grpc_status(error)[:2])

        return grpc.stream_stream_rpc_method_handler(handle, response_serializer=handler.response_serializer)
