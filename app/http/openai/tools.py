"""`tools` and `tool_choice` as a chat completion request spells them."""

from typing import Annotated, Literal

from pydantic import Field

from app.http.generation.fields import MAX_TOOLS, ToolName, functions_only
from app.http.generation.tools import Function
from app.http.inputs import Part, Some
from app.messages import ToolChoice


class FunctionTool(Part):
    harmless = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Part):
    name: ToolName


class NamedTool(Part):
    type: Literal["function"]
    function: FunctionName

    def choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.function.name,), parallel=False)


class Allowance(Part):
    mode: Literal["auto", "required"]
    tools: Annotated[Some[NamedTool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    allowed_tools: Allowance

    def choice(self, parallel: bool) -> ToolChoice:
        names = tuple(tool.function.name for tool in self.allowed_tools.tools)
        return ToolChoice(self.allowed_tools.mode, names, parallel)


ToolParam = Annotated[FunctionTool, functions_only("function")]
ToolSelection = Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
