"""Reads prompts and expected answers from the layouts that fine-tuning data comes in."""

import json
import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from app.cli.evaluation.images import with_images
from app.cli.evaluation.turns import (
    Message,
    as_text,
    is_answer,
    is_chat,
    message_text,
    parse_chat,
    parse_tool,
)
from app.errors import LoadError
from app.protocol.reasoning import ReasoningEffort
from app.sources.records import RecordSchema, on_line, open_records

MAX_FILE_MIB = 512

# In each of these, the first name that a row has is used.
PROMPT_COLUMNS = (
    *("messages", "conversations", "prompt", "instruction", "question", "query", "input", "text"),
    "conversation",
    "chosen",  # preference data with no prompt of its own has whole chats there
)
CONTEXT_COLUMNS = ("input", "context")
SYSTEM_COLUMNS = ("system", "system_prompt")
EXPECTED_COLUMNS = (
    *("expected", "expected_output", "expected_answer", "expected_response", "reference", "ground_truth"),
    *("output", "answer", "completion", "response", "target", "chosen", "label"),
)
_CHAT_COLUMNS = ("messages", "conversations", "chosen")


@dataclass(frozen=True)
class ChatExample:
    """One chat, and the assistant's message that should come next if the file gives one."""

    line: int
    messages: list[Message]
    expected: Message | None
    tools: list[Any] | None = None
    columns: tuple[str, ...] = ()  # those of the row that were used
    unlearned: frozenset[int] = frozenset()  # the indexes of messages with `weight: 0`; `expected` is last
    template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    @property
    def prompt_fields(self) -> dict[str, Any]:
        """The fields of a request, other than its messages, that shape its prompt."""
        fields: dict[str, Any] = {"tools": self.tools, "chat_template_kwargs": self.template_kwargs}
        fields |= {"reasoning_effort": self.reasoning_effort}
        return {name: value for name, value in fields.items() if value}

    @property
    def expected_text(self) -> str | None:
        return None if self.expected is None else message_text(self.expected)


def read_dataset(
    path: Path,
    prompt_column: str | None = None,
    expected_column: str | None = None,
    system: str | None = None,
    limit: int | None = None,
) -> list[ChatExample]:
    """Return the file's examples, or raise a LoadError that names the line and the cause.

    `system` is the system prompt of the rows that have none.
    """
    prompts = (column_key(prompt_column),) if prompt_column else PROMPT_COLUMNS
    answers = (column_key(expected_column),) if expected_column else EXPECTED_COLUMNS

    def accepts(names: list[str]) -> bool:
        keys = list(map(column_key, names))
        has_expected = not expected_column or answers[0] in keys
        is_unique = all(keys.count(key) <= 1 for key in (*prompts, *answers))
        return has_expected and is_unique and not set(prompts).isdisjoint(keys)

    usual = (prompt_column or "prompt", expected_column or "expected")
    required = f"'{usual[0]}' and '{usual[1]}' (or those given as --prompt-column and --expected-column)"
    check_size(path)
    examples = []
    with open_records(path, RecordSchema("evaluation", accepts, required, usual)) as records:
        for line, fields in islice(records, limit):
            with on_line(line):
                row = {column_key(name): value for name, value in fields.items()}
                examples.append(_parse_row(line, row, prompts, answers, system, path.parent))
        if not examples:
            raise ValueError("it has no rows.")
    return examples


def check_size(path: Path) -> None:
    if os.path.isfile(path) and path.stat().st_size > MAX_FILE_MIB * 2**20:  # noqa: PTH113  (it never raises)
        raise LoadError(f"{path} is over the limit of {MAX_FILE_MIB} MiB. Use a sample of its rows.")


def column_key(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _parse_row(
    line: int,
    row: dict[str, Any],
    prompts: tuple[str, ...],
    answers: tuple[str, ...],
    system: str | None,
    folder: Path,
) -> ChatExample:
    used: list[str] = []

    def take(names: tuple[str, ...]) -> Any:
        """Return the value in the first of these columns that the row has, unless it is already used."""
        for name in names:
            if name in row and name not in used:
                used.append(name)
                return row[name]
        return None

    def take_extra(*names: str) -> Any:
        """Take an optional column, unless the user named the prompt's column, which turns guessing off."""
        return take(names) if prompts == PROMPT_COLUMNS else None

    prompt = take(prompts)
    if used[0] in _CHAT_COLUMNS or is_chat(_as_json(prompt)):
        messages = parse_chat(_parse_array(prompt, used[0]))
    else:
        parts = [prompt, take_extra(*CONTEXT_COLUMNS)]
        if not (text := "\n\n".join(filter(str.strip, map(as_text, parts)))):
            raise ValueError(f"has nothing in '{used[0]}'. Fill it in, or delete the row.")
        messages = [*_parse_history(take_extra("history")), {"role": "user", "content": text}]

    # A chat that ends with an answer needs no column for it, unless the user named one.
    answer = None if messages[-1]["role"] == "assistant" and answers == EXPECTED_COLUMNS else take(answers)
    expected = messages.pop() if messages[-1]["role"] == "assistant" else None
    if reply := _parse_reply(answer):
        if reply[0]["role"] == "assistant":
            expected = reply[0]
        else:  # it repeats the prompt
            last = max(index for index, message in enumerate(reply) if message["role"] == "assistant")
            messages, expected = reply[:last], reply[last]
    elif text := as_text(answer).strip():
        expected = {"role": "assistant", "content": text}
    system = as_text(take_extra(*SYSTEM_COLUMNS)) or system
    if system and not any(message["role"] in ("system", "developer") for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("has no message from the user.")
    images = take_extra("images", "image") or []
    images = _as_json(images) or images  # a table's cell may hold a JSON array, or one path
    messages = with_images(messages, images if isinstance(images, list) else [images], folder)

    weights = [message.pop("weight", 1) for message in (*messages, expected or {})]
    unlearned = frozenset(index for index, weight in enumerate(weights) if weight in (0, "0"))

    tools = [
        parse_tool(tool) for name in ("tools", "functions") for tool in _parse_array(take_extra(name), name)
    ]
    if not isinstance(kwargs := _as_json(take_extra("chat_template_kwargs") or {}), dict):
        raise ValueError("should have a JSON object in 'chat_template_kwargs'.")
    try:
        json.dumps([messages, expected, tools, kwargs], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("has half of a surrogate pair or a NaN, which cannot be sent.") from None
    effort = as_text(take_extra("reasoning_effort")).strip().casefold()
    if effort and effort not in get_args(ReasoningEffort):
        raise ValueError(f"should have one of {', '.join(get_args(ReasoningEffort))} in 'reasoning_effort'.")
    options = kwargs or None, effort or None
    return ChatExample(line, messages, expected, tools or None, tuple(used), unlearned, *options)


def _parse_reply(answer: Any) -> list[Message]:
    """Return the messages of an expected answer, or none if it is text or other JSON."""
    turns = value if isinstance(value := _as_json(answer), list) else [value]
    return parse_chat(turns) if is_chat(turns) and any(map(is_answer, turns)) else []


def _as_json(value: Any) -> Any:
    """Return the JSON that a table's cell holds as text, or None if it holds none."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _parse_array(value: Any, column: str) -> list[Any]:
    """Return a JSON array, which a table's cell holds as text."""
    if not isinstance(items := _as_json(value or []), list):
        raise ValueError(f"should have a JSON array in '{column}'.")
    return items


def _parse_history(value: Any) -> list[Message]:
    """Return the earlier turns of an Alpaca row, which are pairs of a prompt and an answer."""
    pairs = _parse_array(value, "history")
    if is_chat(pairs):
        return parse_chat(pairs)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("should have pairs of a prompt and an answer in 'history'.")
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
