"""The types of the request fields that several protocols share, with their size limits."""

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from app.http.inputs import FailFastList, NonEmptyList, RequestObject, T

MAX_DEPTH = 64
MAX_TOOLS = 512
MAX_VALUES = 100_000
TEXT_ONLY = "models here take text only, and no images, audio or files"
ANY_OBJECT_SCHEMA = {"type": "object"}
_MEDIA_TYPES = ("image", "audio", "video", "file", "document")


def _check_size(value: Any, mib: int) -> Any:
    if len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) > mib * 2**20:
        raise ValueError(f"It is over the limit of {mib} MiB")
    return value


def _level_sizes(value: Any) -> Iterator[int]:
    """Yield the number of JSON values at each depth before visiting them, so that a caller can stop."""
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


def _check_value_count(messages: Any) -> Any:
    """Limit the total size: nested lists within their own limits could still block the event loop."""
    if any(total > MAX_VALUES for total in accumulate(_level_sizes(messages))):
        raise ValueError(f"It is over the limit of {MAX_VALUES:,} JSON values")
    return messages


def _decode_object(value: Any) -> Any:
    """Parse a string as a JSON object. Any other value is left for pydantic to validate."""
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


def _reject_media(part: Any) -> Any:
    if any(medium in _type_of(part) for medium in _MEDIA_TYPES):
        raise ValueError(f"It is of type {_type_of(part)!r}, but {TEXT_ONLY}")
    return part


def function_tools_only(function_type: str) -> BeforeValidator:
    """Return a validator that rejects built-in tools, such as web search, which the server would have to run.

    `function_type` is the protocol's `type` for a tool that the client runs.
    """

    def check(tool: Any) -> Any:
        if _type_of(tool) not in ("", function_type):
            raise ValueError(f"This server has no tools of type {_type_of(tool)!r}, only {function_type!r}")
        return tool

    return BeforeValidator(check)


JsonLimits = AfterValidator(_check_size_and_depth)
JsonObject = Annotated[dict[str, Any], JsonLimits]
JsonObjectOrString = Annotated[JsonObject, BeforeValidator(_decode_object)]

ShortString = Annotated[str, Field(max_length=256)]
TokenBudget = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
StopStrings = Annotated[FailFastList[StopString], Field(max_length=64)]

MessageList = Annotated[NonEmptyList[T], Field(max_length=4096), BeforeValidator(_check_value_count)]
ContentParts = Annotated[FailFastList[Annotated[T, BeforeValidator(_reject_media)]], Field(max_length=256)]

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
ToolList = Annotated[
    FailFastList[T], Field(max_length=MAX_TOOLS), BeforeValidator(lambda tools: _check_size(tools, mib=4))
]


class TextOrJsonFormat(RequestObject):
    """An output format without a schema: free text, or any JSON object."""

    type: Literal["text", "json_object"]

    @property
    def required_schema(self) -> dict[str, Any] | None:
        """The JSON Schema that the output must match, if any."""
        return ANY_OBJECT_SCHEMA if self.type == "json_object" else None


class NamedJsonSchema(RequestObject):
    """A JSON Schema for the output. It is enforced whatever `strict` says, and is not shown to the model."""

    required_schema: JsonObject = Field(default=ANY_OBJECT_SCHEMA, alias="schema")
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class JsonSchemaFormat(NamedJsonSchema):
    """An output format that requires JSON matching a schema."""

    type: Literal["json_schema"]
