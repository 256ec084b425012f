"""The images of a chat. A message's content stays one string, with a marker in the place of each image."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

# The delimiters are Unicode's noncharacters. A marker that the prompt has no image for is ordinary text.
IMAGE_MARKER = re.compile("(\ufdd0[0-9a-f]{32}\ufdd1)")


@dataclass(frozen=True)
class ImageInput:
    """An image as the client sent it."""

    url: str = field(repr=False)  # a `data:` URL, or an address
    detail: str | None = None  # OpenAI's hint, which only remote models get
    fetched: bytes | None = field(default=None, repr=False)  # the file, once the gateway has downloaded it

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"

    @cached_property
    def marker(self) -> str:
        digest = hashlib.sha256(f"{self.detail} {self.url}".encode(errors="replace"))
        return f"\ufdd0{digest.hexdigest()[:32]}\ufdd1"


def is_image_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://"))


def split_content(content: str, images: Mapping[str, ImageInput]) -> list[str | ImageInput]:
    """Return a message's texts and images in order, without empty texts."""
    return [images.get(part, part) for part in IMAGE_MARKER.split(content) if part]


def without_images(content: str) -> str:
    """Return only the text of a message."""
    return "\n".join(filter(None, IMAGE_MARKER.split(content)[::2]))
