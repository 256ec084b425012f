"""Begins each HTTP request's context, and logs its record when it ends."""

from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.protocol.headers import begin_request


class AccessLogMiddleware:
    """The outermost middleware, so that it also sees the requests that another one refuses."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        gateway, status = scope["app"].state.gateway, None
        # Serve adds `X-Request-Id` if the client did not, and repeats it in the reply.
        context = begin_request(Headers(scope=scope), gateway.config.strict_requests)

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            endpoint = f"{scope['method']} {quote(scope['path'][:200], safe='/@:')}"
            gateway.request_log.finish(context, endpoint, status)
