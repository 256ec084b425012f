"""The images of the files that `roundhouse eval` reads."""

import json

import pytest

from app.cli.evaluation.dataset import read_dataset
from app.errors import LoadError
from tests.images.models import noise, user

PICTURE = noise(8, 8)
TEXT = {"type": "text", "text": "What?"}


def read(tmp_path, row):
    PICTURE.save(tmp_path / "my cat.png")
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    return read_dataset(path)[0].messages


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user(PICTURE, "What?")]},
        {"messages": [{"role": "user", "content": [{"type": "image", "path": "my cat.png"}, TEXT]}]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image", "text": None}, TEXT | {"index": None}]}
            ],
            "images": [{"bytes": None, "path": "my cat.png"}],
        },
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "my cat.png"},
        {"question": "What?", "images": '["my cat.png"]'},
    ],
    ids=["OpenAI", "transformers", "TRL", "LLaVA", "a table"],
)
def test_each_form(tmp_path, row):
    assert read(tmp_path, row) == [user(PICTURE, "What?")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "image": "my cat.png"}, "places for 2 images, and lists 1"),
        ({"prompt": "What?", "image": "dog.png"}, "Cannot read the image 'dog.png'"),
        ({"prompt": "What?", "image": "rows.jsonl"}, "is not an image"),
        ({"prompt": "What?", "images": [3]}, "neither a path nor a URL"),
    ],
)
def test_a_bad_image_names_its_line(tmp_path, row, message):
    with pytest.raises(LoadError, match=f"line 1.*{message}"):
        read(tmp_path, row)
