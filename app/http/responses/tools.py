"""The tools of the Responses API. The model sees custom and namespaced tools as plain functions."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from app.messages import Tool, ToolChoice
from app.protocol.fields import MAX_TOOLS, ToolList, ToolName, drop_hosted_tools
from app.protocol.ignored import ignore
from app.protocol.objects import NonEmptyList, RequestObject
from app.protocol.tools import FunctionDefinition

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool


def function_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ResponseFunctionTool(FunctionDefinition):
    """A function that the model may call."""

    type: Literal["function"] = "function"


class CustomToolFormat(RequestObject):
    """The form of a custom tool's input: free text, or text that follows a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: Annotated[str, Field(max_length=2**16)] = ""


class ResponseCustomTool(RequestObject):
    """A tool whose input is one text rather than JSON."""

    hint_keys = FunctionDefinition.hint_keys

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomToolFormat = CustomToolFormat(type="text")

    def to_tool(self) -> Tool:
        """Return a function of one string. A regex is enforced, and a Lark grammar is only described."""
        text: dict[str, Any] = {"type": "string"}
        if self.format.type == "grammar" and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.type == "grammar":
            ignore(f"tools.{self.name}.format", "a custom tool's Lark grammar cannot be enforced")
            text["description"] = f"Text that follows this Lark grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Tool(self.name, self.description, parameters)


_Callable = Annotated[ResponseFunctionTool | ResponseCustomTool, Field(discriminator="type")]


class ResponseNamespace(RequestObject):
    """A named group of tools."""

    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Annotated[ToolList[_Callable], drop_hosted_tools("function", "custom")]


ResponseTools = Annotated[
    ToolList[
        Annotated[ResponseFunctionTool | ResponseCustomTool | ResponseNamespace, Field(discriminator="type")]
    ],
    drop_hosted_tools("function", "custom", "namespace"),
]


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the client named it, with the function that the model sees in its place."""

    namespace: str | None
    name: str
    is_custom: bool
    function: Tool


def flatten_tools(
    tools: list[ResponseFunctionTool | ResponseCustomTool | ResponseNamespace],
) -> list[OfferedTool]:
    """Return every tool that can be called. A namespace's description goes before that of its first tool."""
    offered = []
    for entry in tools:
        group = entry if isinstance(entry, ResponseNamespace) else None
        members = entry.tools if isinstance(entry, ResponseNamespace) else [entry]
        namespace = group.name if group else None
        for index, member in enumerate(members):
            function = replace(member.to_tool(), name=function_name(namespace, member.name))
            if group and group.description and index == 0:
                function = replace(function, description=f"{group.description}\n{member.description or ''}")
            offered.append(OfferedTool(namespace, member.name, member.type == "custom", function))
    return offered


class ToolChoiceFunction(RequestObject):
    """A choice of one tool by its name."""

    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (function_name(self.namespace, self.name),), parallel=False)


class ToolChoiceAllowed(RequestObject):
    """A `tool_choice` that limits the model to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        NonEmptyList[ToolChoiceFunction], Field(max_length=MAX_TOOLS), drop_hosted_tools("function", "custom")
    ]

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        names = tuple(function_name(tool.namespace, tool.name) for tool in self.tools)
        return ToolChoice(self.mode, names, parallel)
