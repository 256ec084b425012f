"""Rewrites a conversation into a form that a chat template renders without refusing or losing any of it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby, takewhile
from typing import Any

import jinja2

from app.messages import Tool
from app.text.tool_formats import CALL_TEMPLATES, to_json

Message = dict[str, Any]
INSTRUCTION_ROLES = ("system", "developer")
RESULT_TAGS = "<tool_response>", "</tool_response>"  # for a template that cannot render a tool's result

_TOOL_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

To call one, write this, once for each call, and then stop:
{example}
{results}If you need no tool, just answer."""
_HERMES_EXAMPLE = """<tool_call>\n{"name": "the tool's name", "arguments": {...}}\n</tool_call>"""
_RESULTS_NOTE = "The result will come back between {} and {}. ".format(*RESULT_TAGS)


@dataclass(frozen=True)
class HistoryStyle:
    """The form in which one template takes earlier tool calls, their results and earlier reasoning."""

    calls_as_text: str | None = None  # the format to write calls in, if the template cannot write them
    renders_results: bool = True  # if not, a result becomes a user's message
    one_call_per_turn: bool = False
    arguments_as_text: bool = False
    short_ids: bool = False
    reasoning_key: str = "reasoning_content"
    needs_reasoning: bool = False  # it refuses an assistant's message that has none
    reasoning_excludes_content: bool = False  # it refuses a message that has calls and both of these

    @property
    def renders_calls(self) -> bool:
        return self.calls_as_text is None

    def adapt(self, messages: list[Message]) -> list[Message]:
        names = {call["id"]: call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
        if self.one_call_per_turn and self.renders_calls:
            messages = _one_call_per_turn(messages)
        adapted = [self._assistant(m) if m["role"] == "assistant" else m for m in messages]
        adapted = [self._result(m, names) if m["role"] == "tool" else m for m in adapted]
        has_results = any(message["role"] == "tool" for message in messages)
        return merge_same_roles(adapted) if has_results and not self.renders_results else adapted

    def _assistant(self, message: Message) -> Message:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            if self.calls_as_text:
                pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                message["content"] = _join("\n", message["content"], write_calls(self.calls_as_text, pairs))
            else:
                message["tool_calls"] = list(map(self._call, calls))
        reasoning = message.get("reasoning_content", "")
        if reasoning and calls and self.reasoning_excludes_content:
            reasoning, message["content"] = _join("\n", reasoning, message["content"]), ""
        if reasoning or self.needs_reasoning:
            message[self.reasoning_key] = reasoning
        return message

    def _call(self, call: Message) -> Message:
        function = call["function"]
        if self.arguments_as_text:
            function = function | {"arguments": to_json(function["arguments"])}
        return call | {"id": self._id(call["id"]), "function": function}

    def _result(self, message: Message, names: dict[str, str]) -> Message:
        if not self.renders_results:
            return {"role": "user", "content": f"\n{message['content']}\n".join(RESULT_TAGS)}
        name = {"name": names[call_id]} if (call_id := message["tool_call_id"]) in names else {}
        return name | message | {"tool_call_id": self._id(call_id)}

    def _id(self, call_id: str) -> str:
        """Shorten an id to nine letters and digits if need be, which is all that Mistral's templates take."""
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if self.short_ids else call_id


def tool_schema(tool: Tool) -> dict[str, Any]:
    """Describe a tool in OpenAI's shape, which chat templates expect."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def write_calls(format_name: str, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """Write calls, each a name and its arguments, in one of the named formats."""
    return _call_template(format_name).render(calls=[{"name": n, "arguments": a} for n, a in calls])


def with_tool_instructions(
    messages: list[Message], tools: list[dict[str, Any]], example: str, style: HistoryStyle
) -> list[Message]:
    """Describe the tools in the system prompt, for a template that does not."""
    text = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(to_json(tool["function"]) for tool in tools),
        example=_HERMES_EXAMPLE if style.calls_as_text == "hermes" else example,
        results="" if style.renders_results else _RESULTS_NOTE,
    )
    instructions = list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))
    system = _join("\n\n", *(message["content"] for message in instructions), text)
    return [{"role": "system", "content": system}, *messages[len(instructions) :]]


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield a conversation as it is, and then in forms that ask less and less of a template."""
    yield messages
    as_system = [m | {"role": "system"} if m["role"] in INSTRUCTION_ROLES else m for m in messages]
    yield as_system
    first, *rest = merge_same_roles(as_system)
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    yield merge_same_roles([first, *rest])
    if first["role"] == "system":
        yield merge_same_roles([first | {"role": "user"}, *rest])


def merge_same_roles(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of one role, since many templates require roles to alternate."""
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "tool" or any(message.get("tool_calls") for message in run[:-1]):
            merged += run
        else:
            merged.append(run[-1] | {"content": "\n\n".join(message["content"] for message in run)})
    return merged


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Move each extra call to a turn just before its result."""
    turns: list[Message] = []
    deferred: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            turns += deferred.values()
            deferred = {}
        elif message["tool_call_id"] in deferred:
            turns.append(deferred.pop(message["tool_call_id"]))
        if calls := message.get("tool_calls"):
            deferred = {c["id"]: {"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        turns.append(message)
    return turns + list(deferred.values())


@cache
def _call_template(format_name: str) -> jinja2.Template:
    environment = jinja2.Environment()
    environment.filters["tojson"] = to_json  # Jinja's own escapes HTML and sorts keys
    return environment.from_string(CALL_TEMPLATES[format_name])


def _join(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
