"""Turns an image that the user names into a part of a chat message."""

import base64
import io
from pathlib import Path
from typing import Any

from app.errors import InvalidRequest
from app.messages.images import is_image_url

MAX_IMAGE_MIB = 256


def image_part(source: str, folder: Path = Path()) -> dict[str, Any]:
    """Return the content part for a URL, or for a file whose path may be relative to `folder`."""
    url = source if is_image_url(source) else _data_url(source, folder)
    return {"type": "image_url", "image_url": {"url": url}}


def _data_url(source: str, folder: Path) -> str:
    from PIL import Image

    try:
        path = folder / Path(source).expanduser()
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_MIB * 2**20 + 1)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"Cannot read the image {source[:200]!r}: {cause}.") from None
    if len(data) > MAX_IMAGE_MIB * 2**20:
        raise InvalidRequest(f"{path} is over the limit of {MAX_IMAGE_MIB} MiB.")
    try:
        kind = Image.open(io.BytesIO(data)).format
    except Exception:  # each format's parser fails in its own ways
        raise InvalidRequest(f"{path} is not an image, or is damaged or too large.") from None
    media_type = "jpeg" if kind == "MPO" else str(kind).lower()  # a phone's JPEG with further pictures
    return f"data:image/{media_type};base64,{base64.b64encode(data).decode()}"
