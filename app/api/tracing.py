"""One id for a request, from its header to the log of the replica that does the work."""

import re
import uuid
from contextvars import ContextVar

from fastapi import Request

HEADER = "x-request-id"
request_id: ContextVar[str] = ContextVar("request_id", default="")


def adopt_id(request: Request) -> str:
    """The client's, if it can go into a log line as it is."""
    given = request.headers.get(HEADER, "")
    request_id.set(given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else str(uuid.uuid4()))
    return request_id.get()
