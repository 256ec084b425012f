"""Reads request bodies, within limits on their size, on the work of parsing them, and on their total."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import Request

from app.errors import Overloaded, RequestTimeout, RequestTooLarge
from app.protocol.headers import CLIENT_TIMEOUT_S
from app.protocol.json_counter import JsonCounter

BODIES_IN_MEMORY = 4  # of the largest size, over all connections
_SMALL_BYTES = 2**16  # a body up to this size is never refused, as the HTTP server buffers that much anyway


@dataclass(eq=False)
class _Upload:
    """The memory that one request's body takes."""

    timeout: asyncio.Timeout | None = None  # while it is being read
    size: int = 0
    is_evicted: bool = False


class BodyReader:
    """Reads the bodies of an ingress replica's requests. Each counts towards the total until it is answered.

    When the total is over its limit, the largest body that is still arriving is refused. So clients that
    send slowly cannot keep others out.
    """

    def __init__(self, max_mib: float) -> None:
        self._max_mib = max_mib
        self._large: set[_Upload] = set()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        self._check_size(int(request.headers.get("Content-Length", 0)))
        upload = _Upload()
        try:
            yield await self._receive(request, upload)
        finally:
            self._large.discard(upload)

    async def _receive(self, request: Request, upload: _Upload) -> bytes:
        timeout = upload.timeout = asyncio.timeout(CLIENT_TIMEOUT_S)
        body, counter, loop = bytearray(), JsonCounter(), asyncio.get_running_loop()
        try:
            async with timeout:
                async for chunk in request.stream():  # a chunked body declares no length
                    timeout.reschedule(loop.time() + CLIENT_TIMEOUT_S)
                    body += chunk
                    self._check_size(len(body))
                    counter.add(chunk)
                    counter.check()
                    self._make_room(upload, len(body))
                    if upload.is_evicted:
                        raise TimeoutError
        except TimeoutError:
            if upload.is_evicted:
                raise Overloaded("The server has too many large requests in memory.") from None
            raise RequestTimeout(f"The request's body stalled for {CLIENT_TIMEOUT_S:g} s.") from None
        finally:
            upload.timeout = None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_mib * 2**20:
            raise RequestTooLarge(f"The request body is over the limit of {self._max_mib:g} MiB.")

    def _make_room(self, upload: _Upload, size: int) -> None:
        if size <= _SMALL_BYTES:
            return
        upload.size = size
        self._large.add(upload)
        if sum(each.size for each in self._large) > BODIES_IN_MEMORY * max(64, self._max_mib) * 2**20:
            largest = max((each for each in self._large if each.timeout), key=lambda each: each.size)
            self._large.remove(largest)
            largest.is_evicted = True
            if largest.timeout and not largest.timeout.expired():
                largest.timeout.reschedule(0)
