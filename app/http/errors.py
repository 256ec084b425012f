"""Turns errors into each protocol's error response."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from app.errors import InvalidApiKey, InvalidRequest, Overloaded, RemoteError, RoundhouseError, http_status
from app.http.replies import Json
from app.protocol.headers import retry_after
from app.protocol.validation import invalid_body, message_of
from app.registry.context import current_request

_TEI_ROUTES = ("/", "/embed", "/embed_sparse", "/info", "/invocations", "/predict", "/rerank", "/similarity")
_COHERE_ROUTES = ("/v1/embed", "/v1/rerank", "/v2/embed", "/v2/rerank")
_TEI_TYPES = {400: "Validation", 413: "Validation", 429: "Overloaded", 503: "Unhealthy"}
_ANTHROPIC_ROUTES = "/v1/messages"  # and all below it
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status of `error`, and OpenAI's object for it."""
    if isinstance(error, RequestValidationError):
        error = _from_validation_error(error)
    param = None
    if isinstance(error, RoundhouseError):
        (status, code), message, param = http_status(error), error.message, error.param
    elif isinstance(error, HTTPException):
        status, code, message = error.status_code, "invalid_request", error.detail
    else:
        status, code, message = 500, "internal_error", "The server failed. Its log has the cause."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    counts = {"running": error.running, "queued": error.queued} if isinstance(error, Overloaded) else {}
    reason = {"reason": error.reason} if isinstance(error, InvalidApiKey) else {}
    return status, {"message": message, "type": kind, "param": param, "code": code, **counts, **reason}


def describe_as_anthropic(error: Exception) -> dict[str, Any]:
    """Anthropic's object for `error`, with the extra fields of OpenAI's."""
    status, details = describe(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": details | {"type": kind}}


def route_path(scope: Scope) -> str:
    """The path without the application's route prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


async def error_response(request: Request, error: Exception) -> Json:
    status, details = describe(error)
    record = current_request().record
    record.outcome = "remote_error" if isinstance(error, RemoteError) else details["code"]
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    if isinstance(error, RoundhouseError) and (seconds := retry_after(error)):
        headers = {"Retry-After": seconds}
    path = route_path(request.scope)
    if path.startswith(_ANTHROPIC_ROUTES):
        return Json(describe_as_anthropic(error), status, headers)
    if path in _TEI_ROUTES:
        content = {"error": details["message"], "error_type": _TEI_TYPES.get(status, "Backend")}
        return Json(content, status, headers)
    cohere = {"message": details["message"]} if path in _COHERE_ROUTES else {}
    return Json({"error": details} | cohere, status, headers)


def _from_validation_error(error: RequestValidationError) -> InvalidRequest:
    first = error.errors()[0]
    if first["loc"][0] != "body":
        param = str(first["loc"][-1])
        return InvalidRequest(f"'{param}': {message_of(first)}.", param)
    if not isinstance(error.body, dict):
        return InvalidRequest("The body must be a JSON object, sent with 'Content-Type: application/json'.")
    return invalid_body(error.body, [problem | {"loc": problem["loc"][1:]} for problem in error.errors()])
