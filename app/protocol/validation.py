"""Turns pydantic's account of an invalid request into one error that names the field."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from app.config import NAME_PATTERN, NAME_RULE, TARGET_PATTERN
from app.errors import InvalidRequest

Body = TypeVar("Body", bound=BaseModel)


def validate_body(body_type: type[Body], body: dict[str, Any]) -> Body:
    try:
        return body_type.model_validate(body)
    except ValidationError as error:
        raise invalid_body(body, error.errors()) from None


def invalid_body(body: dict[str, Any], problems: Iterable[Mapping[str, Any]]) -> InvalidRequest:
    """Return the error for a body in which pydantic has found these problems."""
    # A union fails once for each member. The one that got deepest is the one that the client meant.
    path, problem = max(
        ((_path_in(body, problem), problem) for problem in problems),
        key=lambda found: (_is_about_length(found[1]), len(found[0]), not found[1]["type"].endswith("_type")),
    )
    param = ".".join(path)
    return InvalidRequest(f"'{param}': {message_of(problem)}.", param)


def _is_about_length(problem: Mapping[str, Any]) -> bool:
    """Whether a list is too long. That is the cause even if its items also fail another member of a union."""
    return bool(problem["type"] == "too_long")


def message_of(problem: Mapping[str, Any]) -> str:
    match problem["type"]:
        case "union_tag_invalid":
            return f"Input should be one of {problem['ctx']['expected_tags']}"
        case "string_pattern_mismatch" if problem["ctx"]["pattern"] in (NAME_PATTERN, TARGET_PATTERN):
            return f"A name has {NAME_RULE}"
        case "union_tag_not_found":
            return "Field required"
        case _:
            return str(problem["msg"]).removeprefix("Value error, ")


def _path_in(body: Any, problem: Mapping[str, Any]) -> list[str]:
    """The location of a problem, without the names of union members that pydantic adds to it."""
    path = []
    for step in problem["loc"]:
        if step in body if isinstance(body, dict) else isinstance(step, int):
            path.append(str(step)[:100])
            body = body[step]
    if problem["type"] == "missing" and path[-1:] != [problem["loc"][-1]]:
        path.append(problem["loc"][-1])
    if problem["type"].startswith("union_tag"):
        path.append(problem["ctx"]["discriminator"].strip("'"))
    return path
