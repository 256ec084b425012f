"""Turns errors into each protocol's error response."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from app.errors import InvalidRequest, Overloaded, RoundhouseError, http_status
from app.http.replies import Json

_PLAIN_TEXT_ERROR_ROUTES = ("/embed", "/similarity")
_ANTHROPIC_ROUTES = "/v1/messages"  # and all below it
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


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
    path = route_path(request.scope)
    if path.startswith(_ANTHROPIC_ROUTES):
        return Json(describe_as_anthropic(error), status, headers)
    return Json(
        {"error": details["message"] if path in _PLAIN_TEXT_ERROR_ROUTES else details}, status, headers
    )


def _from_validation_error(error: RequestValidationError) -> InvalidRequest:
    if not isinstance(error.body, dict):
        return InvalidRequest("The body must be a JSON object, sent with 'Content-Type: application/json'.")
    # A union fails once for each member. The one that got deepest is the one that the client meant.
    path, problem = max(
        ((_path_in(error.body, problem), problem) for problem in error.errors()),
        key=lambda found: (len(found[0]), not found[1]["type"].endswith("_type")),
    )
    param = ".".join(path)
    return InvalidRequest(f"'{param}': {_message_of(problem)}.", param)


def _message_of(problem: dict[str, Any]) -> str:
    match problem["type"]:
        case "union_tag_invalid":
            return f"Input should be one of {problem['ctx']['expected_tags']}"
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
