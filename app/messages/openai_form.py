"""Writes a chat's messages and tools as OpenAI's API has them, for a remote server or a dataset."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from app.messages.generation import Tool
from app.messages.images import ImageInput, split_content

JsonDict = dict[str, Any]


def openai_message(message: JsonDict, images: Mapping[str, ImageInput]) -> JsonDict:
    """Return a message of a `ChatPrompt` with its calls' arguments as JSON, and its images as parts."""
    written = dict(message)
    if calls := message.get("tool_calls"):
        written["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in calls
        ]
    parts = split_content(message["content"], images) if images else []
    if any(isinstance(part, ImageInput) for part in parts):
        written["content"] = list(map(_content_part, parts))
    return written


def tool_call(call_id: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    """Return a tool call in OpenAI's form. Chat templates take `arguments` as a dict, and clients as JSON."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def openai_tools(tools: Iterable[Tool]) -> list[JsonDict]:
    return [{"type": "function", "function": non_empty(**asdict(tool))} for tool in tools]


def non_empty(**fields: Any) -> JsonDict:
    """Return the fields that are not empty, zero or false."""
    return {key: value for key, value in fields.items() if value}


def _content_part(part: str | ImageInput) -> JsonDict:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": non_empty(url=part.url, detail=part.detail)}
