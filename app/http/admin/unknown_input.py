"""Refuses what an admin route does not know. A misspelt limit or `dry_run` must never be passed over."""

from collections.abc import Collection, Iterable
from typing import Any, get_args

import pydantic_core
from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute

from app.errors import InvalidRequest
from app.http.uploads import is_upload
from app.protocol.objects import RequestObject


async def refuse_unknown_input(request: Request) -> None:
    """A FastAPI dependency that raises if the query or the body has a key that the route does not declare."""
    route: APIRoute = request.scope["route"]
    declared = get_flat_params(route.dependant)
    query = [field.alias for field in declared if isinstance(field.field_info, params.Query)]
    _check_keys(request.query_params, query, "query parameter")
    if len(request.query_params.multi_items()) > len(request.query_params):
        repeated = next(key for key in query if len(request.query_params.getlist(key)) > 1)
        raise InvalidRequest(f"The query parameter '{repeated}' is given more than once.", repeated)
    if is_upload(request.scope) or not (content := await request.body()):
        return
    try:
        body = pydantic_core.from_json(content)
    except ValueError:
        body = content
    if route.body_field and route.body_field.field_info.annotation == dict[str, Any]:
        return  # a model's config, whose keys are checked as in a file
    if isinstance(body, dict):
        _check_keys(body, _body_keys(route), "field")
    elif body is not None and not route.body_field:
        raise InvalidRequest("This route takes no body.")


def _body_keys(route: APIRoute) -> list[str]:
    annotation = route.body_field.field_info.annotation if route.body_field else None
    return [
        key
        for model in (annotation, *get_args(annotation))
        if isinstance(model, type) and issubclass(model, RequestObject)
        for key in (*model.model_fields, *sorted(model.no_op_keys))
    ]


def _check_keys(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for key in given:
        if key not in known:
            name, listed = key[:100], ", ".join(known) or "none"
            raise InvalidRequest(f"Unknown {kind} {name!r}. This route takes: {listed}.", name)
