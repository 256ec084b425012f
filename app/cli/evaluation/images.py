"""Puts the images of a dataset's row into its messages, in the form of OpenAI's chat API."""

import re
from pathlib import Path
from typing import Any

from app.cli.evaluation.turns import Message, is_image
from app.cli.image_files import image_part
from app.errors import InvalidRequest

_TAG = re.compile("(<image>)")  # LLaVA's and LLaMA-Factory's placeholder


def with_images(messages: list[Message], listed: list[Any], folder: Path) -> list[Message]:
    """Return the messages with each image inline, or raise a ValueError.

    The `listed` images fill the placeholders in order. Without any, they go before the user's first text.
    """
    contents = [_parts(message["content"], has_tags=bool(listed)) for message in messages]
    places = [part for parts in contents for part in parts if is_image(part) and not _source(part)]
    if listed and not places:
        places = [{"type": "image"} for _ in listed]
        contents[[message["role"] for message in messages].index("user")][:0] = places
    if len(places) != len(listed):
        raise ValueError(f"has places for {len(places)} images, and lists {len(listed)}.")
    for place, image in zip(places, listed, strict=True):
        place["image"] = image
    return [
        message | {"content": [_resolve(part, folder) for part in parts]}
        if any(map(is_image, parts))
        else message
        for message, parts in zip(messages, contents, strict=True)
    ]


def has_images(messages: list[Message]) -> bool:
    return any(is_image(part) for message in messages for part in _parts(message["content"], has_tags=False))


def _parts(content: Any, has_tags: bool) -> list[Message]:
    if isinstance(content, list):
        return list(map(dict, content))
    texts = _TAG.split(content) if isinstance(content, str) and has_tags else [content]
    is_tag = _TAG.fullmatch if has_tags else lambda _: False
    return [{"type": "image"} if is_tag(text) else {"type": "text", "text": text} for text in texts if text]


def _source(part: Message) -> Any:
    source = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
    return source.get("url") or source.get("path") if isinstance(source, dict) else source


def _resolve(part: Message, folder: Path) -> Message:
    if not is_image(part):
        return {"type": "text", "text": part["text"]}  # without the nulls that `datasets` fills in
    if not isinstance(source := _source(part), str):
        raise ValueError("has an image that is neither a path nor a URL.")
    try:
        return image_part(source, folder)
    except InvalidRequest as error:
        raise ValueError(f"has an image that cannot be sent. {error.message}") from None
