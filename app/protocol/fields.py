"""The types of the request fields that several protocols share, with their size limits."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from app.messages import Constraint
from app.protocol.ignored import ignore
from app.protocol.json_counter import JsonCounter
from app.protocol.objects import FailFastList, NonEmptyList, RequestObject, T

MAX_DEPTH = 64
MAX_MESSAGES = 4096
MAX_PARTS = 256  # of one message
MAX_TOOLS = 512
MAX_VALUES = 100_000
TEXT_ONLY = "models here take text, and images as parts of a chat's messages, but no audio, video or files"
ANY_OBJECT_SCHEMA = {"type": "object"}
_PIECE_LENGTH = 2**18
_MEDIA_TYPES = re.compile("audio|video|file|document")


def _check_size(value: Any, mib: int) -> Any:
    if len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) > mib * 2**20:
        raise ValueError(f"It is over the limit of {mib} MiB")
    return value


def _level_sizes(value: Any) -> Iterator[int]:
    """Yield the number of JSON values at each depth before visiting them, so that a caller can stop."""
    level = [value]
    while containers := [node for node in level if type(node) in (dict, list)]:
        yield sum(map(len, containers))
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]


def _check_size_and_depth(value: Any) -> Any:
    if len(list(_level_sizes(_check_size(value, mib=1)))) > MAX_DEPTH:
        raise ValueError(f"It is nested deeper than the limit of {MAX_DEPTH} levels")
    return value


def _check_value_count(messages: Any) -> Any:
    """Limit the total size: nested lists within their own limits could still block the event loop.

    The values in the `arguments` of earlier calls count too, though they are still text here.
    """
    if any(
        total > MAX_VALUES for total in accumulate(chain(_level_sizes(messages), _argument_sizes(messages)))
    ):
        raise ValueError(f"It is over the limit of {MAX_VALUES:,} JSON values")
    return messages


def _argument_sizes(value: Any) -> Iterator[int]:
    """Yield the number of JSON values in each piece of every string under a key `arguments`."""
    nodes = [value] if isinstance(value, list) else []
    for node in nodes:
        children = node.values() if isinstance(node, dict) else node
        nodes += [child for child in children if type(child) in (dict, list)]
        if isinstance(node, dict) and isinstance(text := node.get("arguments"), str):
            counter = JsonCounter()
            for start in range(0, len(text), _PIECE_LENGTH):
                before = counter.values
                counter.add(text[start : start + _PIECE_LENGTH].encode(errors="replace"))
                yield counter.values - before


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


def _decode_arguments(value: Any) -> Any:
    """Parse the arguments of an earlier tool call, which `max_tokens` may have cut short.

    Chat templates need an object. Text that does not even begin as one is kept under a key.
    """
    if not isinstance(value, str):
        return value
    try:
        text = value.strip() or "{}"
        decoded = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"arguments": value}


def _type_of(part: Any) -> str:
    return str(part.get("type") or "")[:100] if isinstance(part, dict) else ""


def _reject_media(part: Any) -> Any:
    if _MEDIA_TYPES.search(_type_of(part)):
        raise ValueError(f"It is of type {_type_of(part)!r}, but {TEXT_ONLY}")
    return part


def drop_hosted_tools(*own_types: str) -> BeforeValidator:
    """Return a validator that drops the tools which a server would have to run, such as web search.

    `own_types` are the protocol's types of tools that the client runs. The first is the default.
    """

    def drop(tools: Any) -> Any:
        if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
            return tools
        kept = []
        for tool in tools:
            if (kind := _type_of(tool) or own_types[0]) not in own_types:
                ignore(f"tools.{kind}", "this server runs no tools itself")
            else:
                kept.append(tool | {"type": kind} if isinstance(tool, dict) else tool)
        return kept

    return BeforeValidator(drop)


def reject_forced_hosted_tool(*own_types: str) -> BeforeValidator:
    """Return a validator for `tool_choice`, whose types other than `own_types` name a hosted tool."""

    def check(choice: Any) -> Any:
        if _type_of(choice) not in ("", *own_types):
            kind = _type_of(choice)
            raise ValueError(f"It forces {kind!r}, but this server runs no tools. Offer it as a function")
        return choice

    return BeforeValidator(check)


def drop_hosted_items(is_hosted: Callable[[str], bool]) -> BeforeValidator:
    """Return a validator that drops the parts of a history that only another server can use."""

    def drop(items: Any) -> Any:
        if not isinstance(items, list) or len(items) > MAX_MESSAGES:
            return items
        for kind in filter(is_hosted, map(_type_of, items)):
            ignore(kind, "only the server that wrote it can read it")
        return [item for item in items if not is_hosted(_type_of(item))]

    return BeforeValidator(drop)


JsonLimits = AfterValidator(_check_size_and_depth)
JsonObject = Annotated[dict[str, Any], JsonLimits]
JsonObjectOrString = Annotated[JsonObject, BeforeValidator(_decode_object)]
CallArguments = Annotated[JsonObject, BeforeValidator(_decode_arguments)]

ShortString = Annotated[str, Field(max_length=256)]
TokenBudget = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, Field(max_length=1024)]  # an empty one never matches
StopStrings = Annotated[FailFastList[StopString], Field(max_length=64)]

MessageList = Annotated[NonEmptyList[T], Field(max_length=MAX_MESSAGES), BeforeValidator(_check_value_count)]
ContentParts = Annotated[
    FailFastList[Annotated[T, BeforeValidator(_reject_media)]], Field(max_length=MAX_PARTS)
]

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ToolList = Annotated[
    FailFastList[T], Field(max_length=MAX_TOOLS), BeforeValidator(lambda tools: _check_size(tools, mib=4))
]


class TextOrJsonFormat(RequestObject):
    """An output format that is free text, or a JSON object. Some clients add a schema to the latter."""

    type: Literal["text", "json_object"]
    json_schema: JsonObject = Field(default=ANY_OBJECT_SCHEMA, alias="schema", exclude=True)

    def constraint(self, param: str) -> Constraint | None:
        return (
            Constraint("json", self.json_schema, param, strict=False) if self.type == "json_object" else None
        )


class NamedJsonSchema(RequestObject):
    """A JSON Schema for the output. It is not shown to the model.

    It is enforced whatever `strict` says. `strict` only decides about keywords that cannot be enforced.
    """

    json_schema: JsonObject = Field(default=ANY_OBJECT_SCHEMA, alias="schema")
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None

    def constraint(self, param: str) -> Constraint:
        return Constraint("json", self.json_schema, param, strict=bool(self.strict))


class JsonSchemaFormat(NamedJsonSchema):
    """An output format that requires JSON matching a schema."""

    type: Literal["json_schema"]
