"""Shortens a chat that is too long for a model's context, without touching its instructions."""

from dataclasses import replace

from app.messages import ChatPrompt
from app.messages.images import IMAGE_MARKER
from app.text.history import INSTRUCTION_ROLES


def cut_points(chat: ChatPrompt) -> list[int]:
    """Return the indexes of the messages at which a shorter chat can resume, earliest first.

    Each is the start of a turn, or within the last turn, of a step that follows the results of some calls.
    """
    roles = [message["role"] for message in chat.messages]
    first = next((index for index, role in enumerate(roles) if role not in INSTRUCTION_ROLES), 0)
    question = _last_question(chat)
    turns = [index for index in range(first + 1, question + 1) if roles[index] == "user"]
    later = range(max(question, first) + 1, len(roles))
    return turns + [index for index in later if roles[index - 1 : index + 1] == ["tool", "assistant"]]


def resume_at(chat: ChatPrompt, start: int) -> ChatPrompt:
    """Drop the messages before `start`, except for the instructions and the user's last message."""
    question = _last_question(chat)
    kept = [
        message
        for index, message in enumerate(chat.messages)
        if index >= start or index == question or message["role"] in INSTRUCTION_ROLES
    ]
    return replace(chat, messages=kept)


def keep_ends(chat: ChatPrompt, length: int) -> ChatPrompt:
    """Cut each text that is no instruction down to its last `length` characters."""
    messages = [
        message
        if message["role"] in INSTRUCTION_ROLES
        else message | {"content": _end(message["content"], length)}
        for message in chat.messages
    ]
    return replace(chat, messages=messages)


def _end(content: str, length: int) -> str:
    """Return the end of a message's content. An image whose marker would be cut in two is dropped."""
    start = max(0, len(content) - length)
    cut = (marker.end() for marker in IMAGE_MARKER.finditer(content) if marker.start() < start < marker.end())
    return content[next(cut, start) :]


def _last_question(chat: ChatPrompt) -> int:
    return max(
        (index for index, message in enumerate(chat.messages) if message["role"] == "user"), default=-1
    )
