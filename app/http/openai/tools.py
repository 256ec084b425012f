"""The `tools` and `tool_choice` of a chat completion request."""

from typing import Annotated, Literal

from pydantic import Field

from app.http.generation.fields import MAX_TOOLS, ToolName, function_tools_only
from app.http.generation.tools import FunctionDefinition
from app.http.inputs import NonEmptyList, RequestObject
from app.messages import ToolChoice


class ChatFunctionTool(RequestObject):
    """A tool that the model may call."""

    ignored_keys = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: FunctionDefinition


class ChatNamedFunction(RequestObject):
    """The name of a function in `tools`."""

    name: ToolName


class ChatNamedToolChoice(RequestObject):
    """A choice of one tool by its name."""

    type: Literal["function"]
    function: ChatNamedFunction

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.function.name,), parallel=False)


class ChatAllowedTools(RequestObject):
    """The tools that the model may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: Annotated[NonEmptyList[ChatNamedToolChoice], Field(max_length=MAX_TOOLS)]


class ChatAllowedToolChoice(RequestObject):
    """A `tool_choice` that limits the model to some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: ChatAllowedTools

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        names = tuple(tool.function.name for tool in self.allowed_tools.tools)
        return ToolChoice(self.allowed_tools.mode, names, parallel)


ChatTool = Annotated[ChatFunctionTool, function_tools_only("function")]
ChatToolChoice = Annotated[ChatNamedToolChoice | ChatAllowedToolChoice, Field(discriminator="type")]
