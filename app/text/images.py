"""Gives a chat's images to its template, and expands the placeholders that the template writes for them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from app.errors import InvalidRequest
from app.messages import ImageInput
from app.messages.images import split_content
from app.text.history import Message


class ImageTexts(NamedTuple):
    """The tokens of a prompt's images, as text."""

    placeholder: str  # the token that the template writes for an image
    image_token: str  # the token that gets the vision tower's output
    texts: list[str]  # what replaces each placeholder

    def expand(self, prompt: str) -> str:
        first, *rest = prompt.split(self.placeholder)
        if len(rest) != len(self.texts):
            raise InvalidRequest(
                f"The model's chat template shows {len(rest)} of the {len(self.texts)} images.", "messages"
            )
        return first + "".join(image + text for image, text in zip(self.texts, rest, strict=True))


class ContentFormat(NamedTuple):
    """The forms in which one template takes a message's content."""

    takes_strings: bool = True
    image_text: str | None = None  # what it writes for an image in a list of parts, if it takes such a list

    def adapt(self, message: Message, images: Mapping[str, ImageInput], placeholder: str) -> Message:
        """Return a message with its content as the template takes it.

        Most templates take images only from a user. In any other message, we write the same text for them.
        """
        parts = split_content(message["content"], images) if images else [message["content"]]
        has_image = not all(isinstance(part, str) for part in parts)
        if has_image and message["role"] == "user" and self.image_text:
            return message | {"content": list(map(_content_part, parts))}
        text = "".join(part if isinstance(part, str) else self.image_text or placeholder for part in parts)
        return message | {"content": text if self.takes_strings else [_content_part(text)]}


def _content_part(part: str | ImageInput) -> dict[str, Any]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def probe_content_format(render: Callable[[Any], str]) -> ContentFormat:
    """Find a template's format. `render` takes a user's content, and returns "" if the template refuses."""
    before, after = _content_part("ProbeBefore"), _content_part("ProbeAfter")
    with_image = render([before, {"type": "image"}, after])
    if "ProbeBefore" not in with_image or repr(before) in with_image or '"text": "Probe' in with_image:
        return ContentFormat()
    image_text = with_image.partition("ProbeBefore")[2].partition("ProbeAfter")[0]
    return ContentFormat("ProbeText" in render("ProbeText"), image_text if image_text.strip() else None)
