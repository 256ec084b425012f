"""Carries the SDK's requests to the application in this process, and streams its replies back."""

import asyncio
from collections.abc import Iterator
from queue import Empty, SimpleQueue

import httpx2
from starlette.types import Message

from app.client.model_thread import ModelThread
from app.errors import ModelUnavailable
from app.http.errors import describe


class InProcessTransport(httpx2.BaseTransport):
    """An httpx transport that calls the ASGI application on the engine's thread."""

    def __init__(self, model_thread: ModelThread) -> None:
        self._engine_thread = model_thread

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        timeout = request.extensions["timeout"]["read"]
        try:
            if not self._engine_thread.load(awaited=True).wait(timeout):
                raise httpx2.ReadTimeout("The model is still loading.")
            stream = _ResponseStream(self._engine_thread, request, timeout)
        except ModelUnavailable as error:
            status, details = describe(error)
            return httpx2.Response(status, json={"error": details})
        start = stream.next_message()
        return httpx2.Response(start["status"], headers=start["headers"], stream=stream)


class _ResponseStream(httpx2.SyncByteStream):
    """The response to one request. Closing it ends the generation, as a disconnect would."""

    def __init__(self, model_thread: ModelThread, request: httpx2.Request, timeout: float | None) -> None:
        self._timeout = timeout
        self._messages = messages = SimpleQueue[Message | None]()
        unread = [{"type": "http.request", "body": request.read()}]

        async def receive() -> Message:
            if not unread:
                await asyncio.Event().wait()  # a disconnect comes as a cancellation
            return unread.pop()

        async def send(message: Message) -> None:
            messages.put(message)

        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        self._call = model_thread.call(scope, receive, send)
        self._call.add_done_callback(lambda _: messages.put(None))

    def next_message(self) -> Message:
        try:
            message = self._messages.get(timeout=self._timeout)
        except BaseException as error:  # Ctrl-C too
            self.close()
            if isinstance(error, Empty):
                raise httpx2.ReadTimeout("The model gave nothing in time.") from None
            raise
        if message is None:
            raise httpx2.ReadError("This client was closed.") from self._failure()
        return message

    def __iter__(self) -> Iterator[bytes]:
        while True:
            message = self.next_message()
            yield message["body"]
            if not message.get("more_body"):
                return

    def close(self) -> None:
        self._call.cancel()

    def _failure(self) -> BaseException | None:
        return None if self._call.cancelled() else self._call.exception()
