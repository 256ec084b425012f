"""The `tools` and `tool_choice` of a chat completion request."""

from typing import Annotated, Literal

from pydantic import Field

from app.messages import ToolChoice
from app.protocol.fields import (
    MAX_TOOLS,
    ToolList,
    ToolName,
    drop_hosted_tools,
    reject_forced_hosted_tool,
)
from app.protocol.objects import NonEmptyList, RequestObject
from app.protocol.tools import FunctionDefinition, ToolChoiceMode


class ChatFunctionTool(RequestObject):
    """A tool that the model may call."""

    no_op_keys = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: FunctionDefinition


class ChatNamedFunction(RequestObject):
    """The name of a function in `tools`."""

    name: ToolName

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.name,), parallel=False)


class ChatNamedToolChoice(RequestObject):
    """A choice of one tool by its name."""

    type: Literal["function"]
    function: ChatNamedFunction

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return self.function.to_tool_choice(parallel)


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


ChatTools = Annotated[ToolList[ChatFunctionTool], drop_hosted_tools("function")]
ChatToolChoice = Annotated[
    ToolChoiceMode | Annotated[ChatNamedToolChoice | ChatAllowedToolChoice, Field(discriminator="type")],
    reject_forced_hosted_tool("function", "allowed_tools"),
]
