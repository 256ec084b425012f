"""The tools that a request offers, and which of them the model may call."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, Protocol

from app.errors import InvalidRequest
from app.http.generation.fields import JsonObject, ToolName
from app.http.inputs import Part
from app.messages import Tool, ToolChoice

Mode = Literal["auto", "none", "required"]


class Selection(Protocol):
    """A `tool_choice` that is an object."""

    def choice(self, parallel: bool) -> ToolChoice: ...


class Function(Part):
    """OpenAI's definition of a function. Its arguments are constrained whatever `strict` says."""

    unsupported: ClassVar = {"defer_loading": [False], "allowed_callers": [["direct"]], "output_schema": []}

    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or None)


def distinct(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    tools = tuple(tools)
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise InvalidRequest(f"There are {count} tools named '{name}'.", "tools")
    return tools


def choose(given: Mode | Selection, parallel: bool, tools: Sequence[Tool]) -> ToolChoice:
    choice = ToolChoice(given, parallel=parallel) if isinstance(given, str) else given.choice(parallel)
    if unknown := set(choice.names) - {tool.name for tool in tools}:
        raise InvalidRequest(f"'tool_choice' names '{min(unknown)}', which is not in 'tools'.", "tool_choice")
    if choice.mode == "required" and not tools:
        raise InvalidRequest("'tool_choice' requires a call, but there are no 'tools'.", "tool_choice")
    return choice
