"""The tools that a request offers, and which of them the model may call."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, Protocol

from app.errors import InvalidRequest
from app.messages import Tool, ToolChoice
from app.protocol.fields import JsonObject, ToolName
from app.protocol.objects import RequestObject

ToolChoiceMode = Literal["auto", "none", "required"]


class ToolChoiceObject(Protocol):
    """A `tool_choice` that is given as an object, in any protocol."""

    def to_tool_choice(self, parallel: bool) -> ToolChoice: ...


class FunctionDefinition(RequestObject):
    """A function that the model may call. Its arguments follow `parameters` as far as we can enforce."""

    no_op_keys = frozenset({"cache_control"})
    hint_keys: ClassVar = {
        "defer_loading": [False],
        "allowed_callers": [["direct"]],
        "output_schema": [],
    }

    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or None, self.strict)


def unique_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    """Return the tools as a tuple, or raise if two have the same name."""
    tools = tuple(tools)
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise InvalidRequest(f"There are {count} tools named '{name}'.", "tools")
    return tools


def resolve_tool_choice(
    value: ToolChoiceMode | ToolChoiceObject, parallel: bool, tools: Sequence[Tool]
) -> ToolChoice:
    """Translate a request's `tool_choice`, and check it against the tools on offer."""
    choice = ToolChoice(value, (), parallel) if isinstance(value, str) else value.to_tool_choice(parallel)
    if unknown := set(choice.names) - {tool.name for tool in tools}:
        raise InvalidRequest(f"'tool_choice' names '{min(unknown)}', which is not in 'tools'.", "tool_choice")
    if choice.mode == "required" and not tools:
        raise InvalidRequest(
            "'tool_choice' requires a call, but 'tools' has none that the client runs.", "tool_choice"
        )
    return choice
