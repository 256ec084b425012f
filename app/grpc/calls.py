"""What every call goes through: its key is checked, its request read, and its outcome sent as a status."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from app.errors import InvalidRequest, RequestTimeout, RoundhouseError
from app.gateway.gateway import Gateway
from app.gateway.metering import outcome_of
from app.grpc.errors import grpc_status
from app.grpc.reading import Context, MessageBudget, MessageReader
from app.grpc.wire import parse
from app.messages import Target
from app.protocol.headers import CLIENT_TIMEOUT_S, begin_request, context_headers, loggable_id, offered_keys
from app.registry.keys import ApiKeys

logger = logging.getLogger("ray.serve")


class Call:
    """One call in progress: its metadata, and the way to answer it."""

    def __init__(self, context: Context, is_strict: bool) -> None:
        self.context = context
        pairs: Any = context.invocation_metadata() or ()
        # The values are in Latin-1, as HTTP's headers are. Binary ones are left out.
        self.metadata = {key: text.encode().decode("latin-1") for key, text in pairs if isinstance(text, str)}
        self.request = begin_request({"x-request-id": uuid.uuid4().hex} | self.metadata, is_strict)
        self.trailers: dict[str, str] = {}

    @property
    def fingerprint(self) -> str | None:
        """The weights that the client has pinned the call to."""
        return self.metadata.get("x-model-fingerprint") or None

    def identify(self, request_id: str) -> None:
        """Take the call's id from its message, unless its metadata has given one."""
        if request_id and "x-request-id" not in self.metadata:
            self.request.id = loggable_id(request_id)

    async def send_headers(self, target: Target, headers: dict[str, str]) -> None:
        """Send the reply's headers as metadata, with the model, the request's id and what was ignored."""
        headers = {"X-Model": target.model} | headers | context_headers(self.request)
        pairs = [(key.lower(), value) for key, value in headers.items() if value]
        await self.context.send_initial_metadata((*pairs, ("x-request-id", self.request.id)))

    async def send(self, reply: Message) -> None:
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_S):
                await self.context.write(reply.SerializeToString())
        except TimeoutError:
            raise RequestTimeout(f"The client read nothing for {CLIENT_TIMEOUT_S:g} s.") from None
        except grpc.aio.BaseError:  # the client has gone, and gRPC is about to cancel this task
            raise asyncio.CancelledError from None


# A method returns its reply. One that streams sends its replies itself, and returns None.
Method = Callable[[Any, Call], Awaitable[Message | None]]


class CallRunner:
    """Runs each call as its caller. gRPC cancels a call's task at its deadline, or when its client leaves."""

    def __init__(self, gateway: Gateway, keys: ApiKeys) -> None:
        self._gateway, self._keys = gateway, keys
        self._reader, self._budget = MessageReader(), MessageBudget(gateway.config.max_request_mib)
        self._open: set[asyncio.Future[None]] = set()

    def handler(
        self, name: str, method: Method, request_type: type[Message], needs_key: bool
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Return gRPC's handler for a method.

        Every method is registered as a stream, which is the same on the wire. Otherwise gRPC would take in
        a whole request before its key could be checked. Where no key is needed, the request is not read.
        """

        async def answer(call: Call) -> None:
            data: bytes | None = b""
            if needs_key:
                call.request.identify(caller := self._keys.authenticate(offered_keys(call.metadata)))
                await self._gateway.count_request()
                data = await self._reader.read(call.context, caller.id)
            if data is None:
                raise InvalidRequest("The call has no request message.")
            with self._budget.hold(len(data)):
                request, data = parse(request_type, data), None
                if (reply := await method(request, call)) is not None:
                    await call.send(reply)

        async def handle(_requests: object, context: Context) -> None:
            await self._run(name, answer, context)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def drain(self) -> None:
        """Wait until no call is open."""
        while self._open:
            await asyncio.wait(self._open)

    async def _run(self, name: str, answer: Callable[[Call], Awaitable[None]], context: Context) -> None:
        call = Call(context, self._gateway.config.strict_requests)
        code: grpc.StatusCode | None = None
        self._open.add(ended := asyncio.get_running_loop().create_future())
        try:
            await answer(call)
            code = grpc.StatusCode.OK
        except Exception as error:
            if not isinstance(error, RoundhouseError):
                logger.exception("gRPC %s failed.", name)
                error = RoundhouseError("The server failed. Its log has the cause.")
            code, details, call.trailers = grpc_status(error)
            call.request.record.outcome = outcome_of(error)
            context.set_code(code)
            context.set_details(details)
        finally:
            self._open.remove(ended)
            ended.set_result(None)
            self._gateway.request_log.finish(call.request, f"gRPC {name}", code.name if code else None)
        context.set_trailing_metadata(tuple(call.trailers.items()))
