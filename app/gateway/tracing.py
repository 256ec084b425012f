"""One id for a request, from its header to the log of the replica that does the work."""

from contextvars import ContextVar
from urllib.parse import quote

from fastapi import Request

request_id: ContextVar[str] = ContextVar("request_id", default="")


def adopt_id(request: Request) -> None:
    """Serve adds the header if the client did not, and repeats it in the reply."""
    request_id.set(quote(request.headers.get("X-Request-Id", "")[:128], safe=":"))
