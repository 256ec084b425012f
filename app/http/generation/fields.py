"""The types of the fields that several protocols have, each with its limit."""

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from app.http.inputs import Item, Items, Some

MAX_DEPTH = 64
MAX_TOOLS = 512
MAX_VALUES = 100_000
TEXT_ONLY = "models here take text only, and no images, audio or files"
_MEDIA = ("image", "audio", "video", "file", "document")


def _check_size(value: Any, mib: int) -> Any:
    if len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) > mib * 2**20:
        raise ValueError(f"It is over the limit of {mib} MiB")
    return value


def _level_sizes(value: Any) -> Iterator[int]:
    """How many values lie at each depth. A level is counted before it is read."""
    level = [value]
    while containers := [node for node in level if isinstance(node, dict | list)]:
        yield sum(map(len, containers))
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]


def _check_size_and_depth(value: Any) -> Any:
    if len(list(_level_sizes(_check_size(value, mib=1)))) > MAX_DEPTH:
        raise ValueError(f"It is nested deeper than the limit of {MAX_DEPTH} levels")
    return value


def _check_count(messages: Any) -> Any:
    """The limits of lists within lists multiply, to more than the event loop has time to validate."""
    if any(total > MAX_VALUES for total in accumulate(_level_sizes(messages))):
        raise ValueError(f"It is over the limit of {MAX_VALUES:,} JSON values")
    return messages


def _decode_object(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        decoded = pydantic_core.from_json(value.strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"It must hold a JSON object, and is not JSON: {error}") from None
    if not isinstance(decoded, dict):
        raise ValueError("It must hold a JSON object, and holds another kind of value")
    return decoded


def _type_of(part: Any) -> str:
    return str(part.get("type") or "")[:100] if isinstance(part, dict) else ""


def _refuse_media(part: Any) -> Any:
    if any(medium in _type_of(part) for medium in _MEDIA):
        raise ValueError(f"It is of type {_type_of(part)!r}, but {TEXT_ONLY}")
    return part


def functions_only(function_type: str) -> BeforeValidator:
    """Refuses the tools that a server would have to run. `function_type` is what a protocol calls ours."""

    def check(tool: Any) -> Any:
        if _type_of(tool) not in ("", function_type):
            raise ValueError(f"This server has no tools of type {_type_of(tool)!r}, only {function_type!r}")
        return tool

    return BeforeValidator(check)


Bounded = AfterValidator(_check_size_and_depth)
JsonObject = Annotated[dict[str, Any], Bounded]
# An object, or a string that holds one.
EncodedObject = Annotated[JsonObject, BeforeValidator(_decode_object)]

Label = Annotated[str, Field(max_length=256)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[Items[Stop], Field(max_length=64)]

Messages = Annotated[Some[Item], Field(max_length=4096), BeforeValidator(_check_count)]
Parts = Annotated[Items[Annotated[Item, BeforeValidator(_refuse_media)]], Field(max_length=256)]

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Tools = Annotated[
    Items[Item], Field(max_length=MAX_TOOLS), BeforeValidator(lambda tools: _check_size(tools, mib=4))
]
