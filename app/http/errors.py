"""Turns errors into each protocol's error response."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from app.config import NAME_PATTERN, NAME_RULE, TARGET_PATTERN
from app.errors import InvalidRequest, Overloaded, RateLimited, RemoteError, RoundhouseError, http_status
from app.http.replies import Json

_TEI_ROUTES = ("/", "/embed", "/info", "/predict", "/rerank", "/similarity")
_TEI_TYPES = {400: "Validation", 413: "Validation", 429: "Overloaded", 503: "Unhealthy"}
_ANTHROPIC_ROUTES = "/v1/messages"  # and all below it
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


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
    return status, {"message": message, "type": kind, "param": param, "code": code, **counts}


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
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    if isinstance(error, RemoteError) and error.retry_after:
        headers = {"Retry-After": error.retry_after}
    if isinstance(error, RateLimited):
        headers = {"Retry-After": f"{error.retry_after_s:g}"}
    path = route_path(request.scope)
    if path.startswith(_ANTHROPIC_ROUTES):
        return Json(describe_as_anthropic(error), status, headers)
    if path in _TEI_ROUTES:
        content = {"error": details["message"], "error_type": _TEI_TYPES.get(status, "Backend")}
        return Json(content, status, headers)
    cohere = {"message": details["message"]} if path.startswith("/v2/") else {}
    return Json({"error": details} | cohere, status, headers)


def _from_validation_error(error: RequestValidationError) -> InvalidRequest:
    first = error.errors()[0]
    if first["loc"][0] != "body":
        param = str(first["loc"][-1])
        return InvalidRequest(f"'{param}': {_message_of(first)}.", param)
    if not isinstance(error.body, dict):
        return InvalidRequest("The body must be a JSON object, sent with 'Content-Type: application/json'.")
    # A union fails once for each member. The one that got deepest is the one that the client meant.
    path, problem = max(
        ((_path_in(error.body, problem), problem) for problem in error.errors()),
        key=lambda found: (_is_about_length(found[1]), len(found[0]), not found[1]["type"].endswith("_type")),
    )
    param = ".".join(path)
    return InvalidRequest(f"'{param}': {_message_of(problem)}.", param)


def _is_about_length(problem: dict[str, Any]) -> bool:
    """Whether a list is too long. That is the cause even if its items also fail another member of a union."""
    return bool(problem["type"] == "too_long")


def _message_of(problem: dict[str, Any]) -> str:
    match problem["type"]:
        case "union_tag_invalid":
            return f"Input should be one of {problem['ctx']['expected_tags']}"
        case "string_pattern_mismatch" if problem["ctx"]["pattern"] in (NAME_PATTERN, TARGET_PATTERN):
            return f"A name has {NAME_RULE}"
        case "union_tag_not_found":
            return "Field required"
        case _:
            return str(problem["msg"]).removeprefix("Value error, ")


def _path_in(body: Any, problem: dict[str, Any]) -> list[str]:
    """The location of a problem, without the names of union members that pydantic adds to it."""
    path = []
    for step in problem["loc"][1:]:
        if step in body if isinstance(body, dict) else isinstance(step, int):
            path.append(str(step)[:100])
            body = body[step]
    if problem["type"] == "missing" and path[-1:] != [problem["loc"][-1]]:
        path.append(problem["loc"][-1])
    if problem["type"].startswith("union_tag"):
        path.append(problem["ctx"]["discriminator"].strip("'"))
    return path
