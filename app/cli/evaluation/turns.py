"""Converts the turns and the tools of a dataset, such as ShareGPT's, into those of OpenAI's chat API."""

import json
import re
from collections import deque
from typing import Any, TypeGuard

Message = dict[str, Any]

_CALL = "function_call"  # a turn whose text is the JSON of one or more calls
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys([_CALL, "tool_call"], _CALL),
    **dict.fromkeys(["observation", "function_response", "tool_response", "ipython"], "tool"),
}
_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def is_chat(value: Any) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and bool(value) and all(map(role_of, value))


def role_of(turn: Any) -> str | None:
    """Return the role of a turn, or None if it is no turn."""
    if not isinstance(turn, dict):
        return None
    return _ROLES.get(str(turn.get("role") or turn.get("from")).strip().casefold().replace("-", "_"))


def is_answer(turn: Any) -> bool:
    """Return whether a value is a message of the assistant, rather than other JSON with a `role`."""
    return role_of(turn) in ("assistant", _CALL) and bool(turn.keys() & {"content", "value", "tool_calls"})


def is_image(part: Message) -> bool:
    """Return whether a part of a message's content is an image, as OpenAI or transformers writes one."""
    return part.get("type") in ("image_url", "image")


def parse_chat(turns: list[Any]) -> list[Message]:
    """Return the turns as messages, with any `weight`, or raise a ValueError that names the bad one."""
    if not turns:
        raise ValueError("has no messages.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        if not (role := role_of(turn)):
            raise ValueError(f"has no known role in message {number}. Use one of {', '.join(_ROLES)}.")
        try:
            message_text(message := _parse_turn(turn, role))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise ValueError(
                f"has something other than text, images or tool calls in message {number}."
            ) from None
        if message["content"] is None and not message.keys() & {"tool_calls", "function_call"}:
            raise ValueError(f"has no 'content' or 'value' in message {number}.")
        if role == _CALL and messages and messages[-1]["role"] == "assistant":  # one answer in several turns
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    _add_call_ids(messages)
    return messages


def parse_tool(tool: Any) -> Any:
    """Return a tool with OpenAI's wrapper around its function."""
    if not isinstance(tool, dict) or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
    return {"type": "function", "function": function}


def message_text(message: Message) -> str:
    """Return the text of a message. Tool calls are written as a JSON array, without their ids."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join("[image]" if is_image(part) else part["text"] for part in content)
    functions = [call["function"] for call in message.get("tool_calls") or []]
    if message.get("function_call"):
        functions.append(message["function_call"])
    calls = [{"name": function["name"], "arguments": _arguments(function)} for function in functions]
    return "\n".join(filter(None, [content, json.dumps(calls, ensure_ascii=False) if calls else ""]))


def as_text(value: Any) -> str:
    """Return a cell as text. A number, an object or an array in a JSON file stands for its JSON text."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _arguments(function: dict[str, Any]) -> Any:
    arguments = function.get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # a model's call may be cut short
        return arguments


def _parse_turn(turn: Message, role: str) -> Message:
    given = {key: value for key, value in turn.items() if value is not None}  # `datasets` fills in nulls
    content, calls = given.get("content", given.get("value")), given.get("tool_calls")
    message = {key: given[key] for key in given if key not in ("from", "value", "tool_calls")}
    if role == _CALL:
        if isinstance(content, str) and (reasoning := _REASONING.match(content)):
            message["reasoning_content"], content = reasoning[1].strip(), content[reasoning.end() :]
        role, content, calls = "assistant", None, _list_calls(content)
    elif role in ("tool", "function") and not _has_parts(content):
        content = as_text(content)
    message |= {"role": role, "content": content}
    return message | {"tool_calls": list(map(_parse_call, _list_calls(calls)))} if calls else message


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and (part.get("type") == "text" or is_image(part)) for part in content
    )


def _list_calls(value: Any) -> list[Any]:
    """Return one call or several as a list. They may be JSON text, in Hermes' tags or not."""
    if isinstance(value, str):
        value = list(map(json.loads, _TAGGED_CALL.findall(value))) or json.loads(value)
    if not value:
        raise ValueError("no call")
    return value if isinstance(value, list) else [value]


def _parse_call(call: Message) -> Message:
    function = call.get("function") or call
    arguments = as_text(function.get("arguments") or function.get("parameters") or {})
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _add_call_ids(messages: list[Message]) -> None:
    """Give ids to the calls and the results that lack them. Results answer the last calls in order."""
    unanswered = deque[str]()
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                call["id"] = call["id"] or f"call_{position}_{index}"
            unanswered = deque(call["id"] for call in calls)
        elif message["role"] == "tool" and not message.get("tool_call_id"):
            # A result has no matching call if the call was written as plain text in an answer.
            message["tool_call_id"] = unanswered.popleft() if unanswered else f"call_{position}"
