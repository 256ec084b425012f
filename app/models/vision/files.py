"""Opens image files, and refuses those that are damaged or too large before they are decoded."""

import base64
import io
import re
from urllib.parse import unquote

from PIL import Image, ImageOps

from app.errors import InvalidRequest
from app.messages import ImageInput

# Pillow knows many more, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def image_bytes(image: ImageInput) -> bytes:
    """Return an image's file, which is inline or has been fetched."""
    if image.fetched is not None:
        return image.fetched
    if not (header := _DATA_URL.match(image.url)):
        raise InvalidRequest("An image's URL must have the form data:image/png;base64,DATA.", "messages")
    try:  # clients differ in their alphabet, padding and line breaks
        return base64.b64decode(unquote(image.url[header.end() :]) + "==", altchars=b"-_")
    except ValueError:
        raise InvalidRequest("An image's data is not valid base64.", "messages") from None


def open_image(data: bytes, max_pixels: int) -> Image.Image:
    """Read a file's header alone. The format is that of its content, whatever type the client named."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InvalidRequest("An image has too many pixels. Scale it down.", "messages") from None
    except Exception:  # each format's parser fails in its own ways
        message = "An image is damaged, or is not a JPEG, PNG, WebP, GIF, BMP or AVIF file."
        raise InvalidRequest(message, "messages") from None
    if image.width * image.height > max_pixels:
        raise InvalidRequest(
            f"An image has {image.width} x {image.height} pixels, and `images.max_pixels` is {max_pixels:,}. "
            "Scale it down.",
            "messages",
        )
    return image


def decode_image(image: Image.Image) -> Image.Image:
    """Return the pixels upright and in RGB, as transformers' `load_image` does."""
    try:
        return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        raise InvalidRequest(f"An image is damaged: {str(error)[:200].rstrip('.')}.", "messages") from None
