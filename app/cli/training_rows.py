"""Reads the files of `train-adapter` as `eval` does, and chooses the rows to hold out."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from app.cli.evaluation.dataset import ChatExample
from app.cli.terminal import print_note
from app.errors import ConfigError, InvalidRequest, LoadError
from app.protocol.openai.request import ChatCompletionRequest
from app.protocol.validation import validate_body
from app.training.sequences import TrainingChat

MAX_HELD_OUT = 200  # rows, unless a share is asked for
MIN_ROWS_TO_HOLD_OUT = 20
Reader = Callable[[Path], list[ChatExample]]


class _Row(NamedTuple):
    prompt: bytes  # a hash of all that comes before the last answer
    chat: TrainingChat


def read_rows(
    paths: Sequence[Path], test: Path | None, percent: float | None, read: Reader
) -> tuple[list[TrainingChat], list[TrainingChat]]:
    """Return the rows to learn and those to score on. No prompt is among both.

    A later file's row replaces an earlier file's rows with the same prompt. Only the first file's rows are
    held out, so every correction is learned.
    """
    first, *later = (_read(path, read) for path in paths)
    corrections: list[_Row] = []
    for rows in later:
        prompts, before = {row.prompt for row in rows}, len(first) + len(corrections)
        first, corrections = _without(first, prompts), _without(corrections, prompts)
        if replaced := before - len(first) - len(corrections):
            print_note(f"Rows that a later file replaces: {replaced}.")
        corrections += rows
    held_out = _read(test, read) if test else _hold_out(first, percent)
    training = _without(first + corrections, {row.prompt for row in held_out})
    if test and (shared := len(first) + len(corrections) - len(training)):
        print_note(f"Rows left out because {test} has their prompts: {shared}.")
    if not training:
        raise ConfigError("Every row is held out, so none is left to train on.")
    print_note(f"Rows: {len(training)} to learn, and {len(held_out)} held out.")
    return [row.chat for row in training], [row.chat for row in held_out]


def _read(path: Path, read: Reader) -> list[_Row]:
    examples = read(path)
    rows = [row for example in examples if (row := _to_row(path, example))]
    if not rows:
        raise LoadError(
            f"{path} has no answers to learn. If a column holds them, name it with --expected-column."
        )
    columns = dict.fromkeys(column for example in examples for column in example.columns)
    skipped = (
        f" Left out for having no answer: {len(examples) - len(rows)}." if len(rows) < len(examples) else ""
    )
    print_note(f"Rows in {path}: {len(examples)}. Columns: {', '.join(columns)}.{skipped}")
    return rows


def _to_row(path: Path, example: ChatExample) -> _Row | None:
    """Parse an example as the server parses a request. Return None if it has no answer to learn."""
    place, messages = f"{path}, line {example.line}", [*example.messages, *filter(None, [example.expected])]
    try:
        body = {"model": "base", "messages": messages} | example.prompt_fields
        request = validate_body(ChatCompletionRequest, body)
        chat = request.to_chat(request.messages)
    except InvalidRequest as error:
        raise LoadError(f"{place} cannot be trained on. {error.message}") from None
    question = next(index for index, message in enumerate(chat.messages) if message["role"] == "user")
    answers = tuple(
        index
        for index, message in enumerate(chat.messages)
        if index > question and message["role"] == "assistant" and index not in example.unlearned
        if message["content"].strip() or message.get("tool_calls")
    )
    if not answers:
        return None
    prompt = json.dumps([messages[: answers[-1]], example.prompt_fields], sort_keys=True)
    return _Row(hashlib.sha256(prompt.encode()).digest(), TrainingChat(place, chat, answers))


def _hold_out(rows: list[_Row], percent: float | None) -> list[_Row]:
    """Choose prompts by their hashes, so that the choice changes little when rows are added."""
    prompts = sorted({row.prompt for row in rows})
    if percent is None:
        count = min(len(prompts) // 10, MAX_HELD_OUT) if len(prompts) >= MIN_ROWS_TO_HOLD_OUT else 0
    else:
        count = max(round(len(prompts) * percent / 100), percent > 0)
    chosen = set(prompts[:count])
    return [row for row in rows if row.prompt in chosen]


def _without(rows: list[_Row], prompts: set[bytes]) -> list[_Row]:
    return [row for row in rows if row.prompt not in prompts]
