"""Rewrites tools, earlier tool calls and their results into a form that the chat template accepts."""

import hashlib
import json
from itertools import groupby
from typing import Any

from app.messages import Tool
from app.text.output_format import LLAMA3, MISTRAL, MISTRAL_LIST, ToolCallFormat

Message = dict[str, Any]

_TOOL_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

To call one, write this, once for each call, and then stop:
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>
The result will come back between <tool_response> and </tool_response>. If you need no tool, just answer."""


def tool_schema(tool: Tool) -> dict[str, Any]:
    """Describe a tool in OpenAI's shape, which chat templates expect."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def for_native_template(messages: list[Message], call_format: ToolCallFormat) -> list[Message]:
    """Adapt messages to a template that supports tools. Each tool result gets the name of its tool."""
    names = {call["id"]: call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
    messages = [{"name": names[id]} | m if (id := m.get("tool_call_id")) in names else m for m in messages]
    if call_format in (MISTRAL, MISTRAL_LIST):
        return [_with_short_ids(message) for message in messages]
    return _one_call_per_turn(messages) if call_format == LLAMA3 else messages


def for_plain_template(
    messages: list[Message], tools: list[dict[str, Any]], has_system: bool
) -> list[Message]:
    """Write tools, calls and results as Hermes-style text, for a template that does not support tools."""
    if not tools and not any(m["role"] == "tool" or m.get("tool_calls") for m in messages):
        return messages
    turns = [_as_text(message) for message in messages]
    if tools:
        text = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        turns.insert(turns[0]["role"] == "system", {"role": "system", "content": text})
    if not has_system:
        turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
    # Many templates require roles to alternate, so consecutive turns of one role are merged.
    runs = [list(run) for _, run in groupby(turns, key=lambda turn: turn["role"])]
    return [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)} for run in runs]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [
        f"<tool_call>\n{_json({key: call['function'][key] for key in ('name', 'arguments')})}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_short_ids(message: Message) -> Message:
    """Shorten tool call ids to nine letters and digits, which is all that Mistral's templates accept."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Move each extra call to a turn just before its result. Llama 3's templates allow one per turn."""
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


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
