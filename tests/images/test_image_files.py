"""Which files are taken as images, and what is made of them."""

import base64
import struct
import zlib

import pytest
from PIL import Image, ImageFile
from transformers.image_utils import load_image

from app.errors import InvalidRequest
from app.messages import ImageInput
from app.models.vision.files import decode_image, image_bytes, open_image
from tests.images.models import chat, data_url, file_of, noise, user
from tests.text.asking import alone, request

PICTURE = noise(30, 20)
ROTATED = Image.Exif()
ROTATED[0x0112] = 6
TRANSPARENT = Image.merge("RGBA", [*PICTURE.split(), noise(30, 20, 1).convert("L")])
FILES = {
    "rotated JPEG": file_of(PICTURE, "JPEG", exif=ROTATED),
    "phone's JPEG with a second picture": file_of(PICTURE, "MPO", save_all=True, append_images=[PICTURE]),
    "transparent PNG": file_of(TRANSPARENT),
    "palette PNG": file_of(PICTURE.quantize(16), transparency=0),
    "16-bit PNG": file_of(PICTURE.convert("L").convert("I;16")),
    "WebP": file_of(TRANSPARENT, "WEBP"),
    "greyscale": file_of(PICTURE.convert("L"), "JPEG"),
    "CMYK": file_of(PICTURE.convert("CMYK"), "JPEG"),
    "animated GIF": file_of(PICTURE, "GIF", save_all=True, append_images=[noise(30, 20, 2)]),
    "BMP": file_of(PICTURE, "BMP"),
}


def read(url):
    return decode_image(open_image(image_bytes(ImageInput(url)), 10_000))


def claiming(side):
    """Return a small PNG whose header claims to be a square of this side."""
    png = file_of(PICTURE)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_what_transformers_loader_gives(kind):
    ours, theirs = read(data_url(FILES[kind])), load_image(data_url(FILES[kind]))
    assert (ours.size, ours.mode, ours.tobytes()) == (theirs.size, "RGB", theirs.tobytes())
    assert ours.size == ((20, 30) if kind == "rotated JPEG" else (30, 20))


@pytest.mark.parametrize(
    "encode", [base64.encodebytes, lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")]
)
def test_base64_as_other_clients_write_it(encode):
    url = f"DATA:application/octet-stream;base64,{encode(file_of(PICTURE)).decode()}"
    assert read(url).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(b""), "damaged, or is not"),
        (data_url(b"<svg xmlns='http://www.w3.org/2000/svg'/>"), "damaged, or is not"),
        (data_url(file_of(PICTURE, "EPS")), "damaged, or is not"),
        (data_url(file_of(PICTURE)[:-200]), "damaged: .*truncated"),
        (data_url(claiming(101)), "101 x 101 pixels, and `images.max_pixels` is 10,000"),
        (data_url(claiming(100_000)), "too many pixels"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,abc", "must have the form"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_is_refused(url, message):
    with pytest.raises(InvalidRequest, match=message):
        read(url)


def test_no_image_is_decoded_if_another_is_too_large(saved, start, monkeypatch):
    engine, prompt = start(saved("qwen3_vl")[0]), chat(user(PICTURE, claiming(9000)))
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(InvalidRequest, match="9000 x 9000"):
        alone(engine, request("base", prompt))


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_tiny_and_narrow_images(saved, start, family):
    engine = start(saved(family)[0])
    assert alone(
        engine, request("base", chat(user(noise(1, 1), noise(3, 90), noise(30, 1))), max_tokens=1)
    ).tokens
