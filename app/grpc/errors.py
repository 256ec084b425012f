"""Turns errors into gRPC statuses, by way of their HTTP status."""

from urllib.parse import quote

from grpc import StatusCode

from app.errors import ModelIdentityMismatch, RoundhouseError, http_status
from app.protocol.headers import retry_after

_CODES = {
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    412: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    502: StatusCode.UNAVAILABLE,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_MAX_DETAILS_BYTES = 2000  # escaping can triple them, and clients drop trailers of over 8 KiB


def grpc_status(error: RoundhouseError) -> tuple[StatusCode, str, dict[str, str]]:
    """Return an error's status code, its details, and its trailing metadata."""
    status, name = http_status(error)
    code = _CODES.get(status, StatusCode.INVALID_ARGUMENT if status < 500 else StatusCode.INTERNAL)
    prefix = "model identity mismatch: " if isinstance(error, ModelIdentityMismatch) else ""  # for LocalAI
    details = (prefix + error.message).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
    trailers = {"x-error-code": name} | ({"retry-after": wait} if (wait := retry_after(error)) else {})
    # These values may come from a remote model's server, so they are escaped.
    return code, details, {key: quote(value[:100], safe=" ,:") for key, value in trailers.items()}
