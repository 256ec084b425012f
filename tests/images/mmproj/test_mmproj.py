"""`mmproj` files that llama.cpp's converter made, against transformers' answers for their sources."""

import json
import shutil
from pathlib import Path

import pytest

from app import sources
from app.errors import InvalidRequest
from app.sources import hub
from app.sources.mmproj_files import find_mmproj
from tests.images.mmproj.record import FOLDER, MESSAGES, MODELS
from tests.images.test_vision_families import TEXT, ask, assert_same
from tests.text.asking import alone


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("family", MODELS)
def test_each_family(start, family):
    engine = start(sources.fetch(str(FOLDER / f"{family}.gguf")))
    assert_same(
        alone(engine, ask("base", MESSAGES)), json.loads((FOLDER / "answers.json").read_text())[family]
    )


def test_a_model_with_an_unusable_file_is_served_as_its_text_model(tmp_path, start):
    model = shutil.copy(FOLDER / "idefics3.gguf", tmp_path)
    plain = start(sources.fetch(model))
    (tmp_path / "mmproj-F16.gguf").write_bytes((FOLDER / "mmproj-idefics3.gguf").read_bytes()[:2000])
    engine = start(sources.fetch(model))
    assert any("mmproj-F16.gguf cannot be used" in warning for warning in engine.info.warnings)
    assert alone(engine, ask("base", TEXT)).tokens == alone(plain, ask("base", TEXT)).tokens
    with pytest.raises(InvalidRequest, match="takes text only"):
        alone(engine, ask("base", MESSAGES))


def test_the_file_is_downloaded_with_a_model_on_the_hub(tmp_path, monkeypatch, start):
    monkeypatch.setattr(hub, "list_files", lambda *_: [path.name for path in FOLDER.iterdir()])
    monkeypatch.setattr(hub, "download", lambda repo, file, *_: Path(shutil.copy(FOLDER / file, tmp_path)))
    assert start(sources.fetch("org/repo:idefics3.gguf")).info.takes_images
    assert {path.name for path in tmp_path.glob("*.gguf")} == {"idefics3.gguf", "mmproj-idefics3.gguf"}


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        (
            "Smol-256M-Q8_0",
            ["mmproj-Smol-256M-Q8_0", "mmproj-Smol-256M-f16", "Other-Q8_0"],
            "mmproj-Smol-256M-f16",
        ),
        ("gemma-3-4b-it-UD-Q4_K_XL", ["gemma-3-4b-it-BF16", "mmproj-F32", "mmproj-F16"], "mmproj-F16"),
        ("gemma-3-4b-it-Q4_K_M-00001-of-00002", ["mmproj-model-f16"], "mmproj-model-f16"),
        ("Qwen3.5-4B.IQ4_XS", ["Qwen3.5-4B.mmproj-Q8_0"], "Qwen3.5-4B.mmproj-Q8_0"),
        ("gemma-3-4b-it-Q4_K_M", ["mmproj-F16", "medgemma-4b-Q4_K_M"], None),
        ("gemma-3-4b-it-Q4_K_M", ["mmproj-medgemma-4b-f16"], None),
    ],
)
def test_which_file_belongs_to_a_model(model, others, expected):
    found = find_mmproj(f"{model}.gguf", [f"{name}.gguf" for name in (model, *others)])
    assert found == (expected and f"{expected}.gguf")
