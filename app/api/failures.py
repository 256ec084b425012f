"""Errors as clients see them."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from app.api.replies import Json
from app.errors import HTTP_STATUS, InvalidRequest, Overloaded, RoundhouseError

# These routes answer {"error": "text"}; all others answer in OpenAI's shape.
_PLAIN_ROUTES = ("/embed", "/similarity")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status of `error`, and OpenAI's object for it."""
    if isinstance(error, RequestValidationError):
        error = _name_the_field(error)
    param = None
    if isinstance(error, RoundhouseError) and type(error) in HTTP_STATUS:
        (status, code), message, param = HTTP_STATUS[type(error)], error.message, error.param
    elif isinstance(error, HTTPException):
        status, code, message = error.status_code, "invalid_request", error.detail
    else:
        status, code, message = 500, "internal_error", "The server failed. Its log has the cause."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    counts = {"running": error.running, "queued": error.queued} if isinstance(error, Overloaded) else {}
    return status, {"message": message, "type": kind, "param": param, "code": code, **counts}


def route_path(scope: Scope) -> str:
    """The path without the application's route prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


async def respond(request: Request, error: Exception) -> Json:
    status, details = describe(error)
    plain = route_path(request.scope) in _PLAIN_ROUTES
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    return Json({"error": details["message"] if plain else details}, status, headers)


def _name_the_field(error: RequestValidationError) -> InvalidRequest:
    if not isinstance(error.body, dict):
        return InvalidRequest("The body must be a JSON object, sent with 'Content-Type: application/json'.")
    # A union fails once for each member. The one that got deepest is the one that the client meant.
    path, problem = max(
        ((_path_in(error.body, problem), problem) for problem in error.errors()),
        key=lambda found: (len(found[0]), not found[1]["type"].endswith("_type")),
    )
    param = ".".join(path)
    return InvalidRequest(f"'{param}': {problem['msg'].removeprefix('Value error, ')}.", param)


def _path_in(body: Any, problem: dict[str, Any]) -> list[str]:
    """The location of a problem, less the names of union members that pydantic mixes in."""
    path = []
    for step in problem["loc"][1:]:
        if step in body if isinstance(body, dict) else isinstance(step, int):
            path.append(str(step))
            body = body[step]
    if problem["type"] == "missing" and path[-1:] != [problem["loc"][-1]]:
        path.append(problem["loc"][-1])
    return path
