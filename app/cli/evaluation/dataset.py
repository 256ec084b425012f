"""Reads prompts and expected answers from the layouts that fine-tuning data comes in."""

import json
import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard

from app.errors import LoadError
from app.records import RecordSchema, on_line, open_records

MAX_FILE_MIB = 512

# In each of these, the first name that a row has is used.
PROMPT_COLUMNS = ("messages", "conversations", "prompt", "instruction", "question", "query", "input", "text")
CONTEXT_COLUMNS = ("input", "context")
SYSTEM_COLUMNS = ("system", "system_prompt")
EXPECTED_COLUMNS = (
    *("expected", "expected_output", "expected_answer", "expected_response", "reference", "ground_truth"),
    *("output", "answer", "completion", "response", "target", "label"),
)
_CHAT_COLUMNS = ("messages", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")

Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """One chat, and the assistant's message that should come next if the file gives one."""

    line: int
    messages: list[Message]
    expected: Message | None
    tools: list[Any] | None = None
    columns: tuple[str, ...] = ()  # those of the row that were used

    @property
    def expected_text(self) -> str | None:
        return None if self.expected is None else message_text(self.expected)


def read_dataset(
    path: Path,
    prompt_column: str | None = None,
    expected_column: str | None = None,
    system: str | None = None,
    limit: int | None = None,
) -> list[Example]:
    """Return the file's examples, or raise a LoadError that names the line and the cause.

    `system` is the system prompt of the rows that have none.
    """
    prompts = (_column_key(prompt_column),) if prompt_column else PROMPT_COLUMNS
    answers = (_column_key(expected_column),) if expected_column else EXPECTED_COLUMNS

    def accepts(names: list[str]) -> bool:
        keys = list(map(_column_key, names))
        has_expected = not expected_column or answers[0] in keys
        is_unique = all(keys.count(key) <= 1 for key in (*prompts, *answers))
        return has_expected and is_unique and not set(prompts).isdisjoint(keys)

    usual = (prompt_column or "prompt", expected_column or "expected")
    required = f"'{usual[0]}' and '{usual[1]}' (or those given as --prompt-column and --expected-column)"
    if os.path.isfile(path) and path.stat().st_size > MAX_FILE_MIB * 2**20:  # noqa: PTH113  (it never raises)
        raise LoadError(f"{path} is over the limit of {MAX_FILE_MIB} MiB. Evaluate on a sample of its rows.")
    examples = []
    with open_records(path, RecordSchema("evaluation", accepts, required, usual)) as records:
        for line, fields in islice(records, limit):
            with on_line(line):
                row = {_column_key(name): value for name, value in fields.items()}
                examples.append(_parse_row(line, row, prompts, answers, system))
        if not examples:
            raise ValueError("it has no rows.")
    return examples


def message_text(message: Message) -> str:
    """Return the text of a message. Tool calls are written as a JSON array, without their ids."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    functions = [call["function"] for call in message.get("tool_calls") or []]
    if message.get("function_call"):
        functions.append(message["function_call"])
    calls = [{"name": function["name"], "arguments": _arguments(function)} for function in functions]
    return "\n".join(filter(None, [content, json.dumps(calls, ensure_ascii=False) if calls else ""]))


def _arguments(function: dict[str, Any]) -> Any:
    arguments = function.get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # a model's call may be cut short
        return arguments


def _column_key(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _parse_row(
    line: int, row: dict[str, Any], prompts: tuple[str, ...], answers: tuple[str, ...], system: str | None
) -> Example:
    used: list[str] = []

    def take(names: tuple[str, ...]) -> Any:
        """Return the value in the first of these columns that the row has, unless it is already used."""
        for name in names:
            if name in row and name not in used:
                used.append(name)
                return row[name]
        return None

    def take_extra(*names: str) -> Any:
        """Do the same, unless the user named the prompt's column: the others may then mean anything."""
        return take(names) if prompts == PROMPT_COLUMNS else None

    prompt = take(prompts)
    if used[0] in _CHAT_COLUMNS or _is_chat(prompt):
        messages = _parse_chat(_parse_array(prompt, used[0]))
    else:
        parts = [prompt, take_extra(*CONTEXT_COLUMNS)]
        if not (text := "\n\n".join(filter(str.strip, map(_as_text, parts)))):
            raise ValueError(f"has nothing in '{used[0]}'. Fill it in, or delete the row.")
        messages = [*_parse_history(take_extra("history")), {"role": "user", "content": text}]

    system = _as_text(take_extra(*SYSTEM_COLUMNS)) or system
    if system and not any(message["role"] in ("system", "developer") for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    # A chat that ends with an answer needs no column for it, unless the user named one.
    answer = None if messages[-1]["role"] == "assistant" and answers == EXPECTED_COLUMNS else take(answers)
    expected = messages.pop() if messages[-1]["role"] == "assistant" else None
    if _is_chat(answer):
        expected = _parse_chat(answer)[0]
    elif text := _as_text(answer).strip():
        expected = {"role": "assistant", "content": text}
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("has no message from the user.")

    tools = _parse_array(take_extra("tools"), "tools")
    tools += [
        {"type": "function", "function": each} for each in _parse_array(take_extra("functions"), "functions")
    ]
    try:
        json.dumps([messages, expected, tools], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("has half of a surrogate pair or a NaN, which cannot be sent.") from None
    return Example(line, messages, expected, tools or None, tuple(used))


def _as_text(value: Any) -> str:
    """Return a cell as text. A number, an object or an array in a JSON file stands for its JSON text."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parse_array(value: Any, column: str) -> list[Any]:
    """Return a JSON array, which a table's cell holds as text."""
    try:
        items = json.loads(value) if isinstance(value, str) and value else value or []
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        raise ValueError(f"should have a JSON array in '{column}'.")
    return items


def _parse_history(value: Any) -> list[Message]:
    """Return the earlier turns of an Alpaca row, which are pairs of a prompt and an answer."""
    pairs = _parse_array(value, "history")
    if _is_chat(pairs):
        return _parse_chat(pairs)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("should have pairs of a prompt and an answer in 'history'.")
    return [
        {"role": role, "content": _as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_chat(value: Any) -> TypeGuard[list[Message]]:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and _role(turn) in _ROLES for turn in value)
    )


def _role(turn: dict[str, Any]) -> str:
    role = str(turn.get("role", turn.get("from"))).casefold()
    return _SHAREGPT_ROLES.get(role, role)


def _parse_chat(turns: list[Any]) -> list[Message]:
    """Return OpenAI's or ShareGPT's turns as the messages of a request."""
    if not turns:
        raise ValueError("has no messages.")
    messages = []
    for number, turn in enumerate(turns, start=1):
        if not _is_chat([turn]):
            raise ValueError(f"has no known role in message {number}. Use one of {', '.join(_ROLES)}.")
        message = {key: value for key, value in turn.items() if key not in ("from", "value", "weight")}
        message |= {"role": _role(turn), "content": turn.get("content", turn.get("value"))}
        try:
            message_text(message)
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"has something other than text or tool calls in message {number}.") from None
        messages.append(message)
    return messages
