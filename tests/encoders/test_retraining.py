"""A router's distance score, mistakes and comparison with a baseline. The rows are model-labelled."""

import csv
import json
import shutil

import numpy as np
import pytest

from app.encoders.router import storage
from app.errors import RoundhouseError
from tests.encoders.graphs import FakeGpu
from tests.encoders.training import decide, load, probs, train, write

pytestmark = pytest.mark.slow

CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quito", "Porto", "Accra", "Hanoi", "Turin"]
TEMPLATES = {
    "weather": ["Will it rain in {}?", "How warm is it in {} today?"],
    "travel": ["Book me a flight to {}", "Find a hotel in {}"],
}
UNRELATED = [
    *("Who painted this portrait?", "Fix my leaking tap", "What is a prime number?", "Tell me a joke"),
    *("How do bees make honey?", "Reset my password", "My knee hurts", "Play some jazz", "Define irony"),
    *("Is gold a good investment?", "Teach me to knit", "Why did Rome fall?"),
]
STRANGER = "The committee adjourned without a quorum"
FORMULA = '=HYPERLINK("x");\x1b[2J will it rain in Oslo?'


def rows(cities):
    return [
        {"text": template.format(city), "label": label}
        for label, templates in TEMPLATES.items()
        for template in templates
        for city in cities
    ]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    unrelated = [{"text": text, "label": "out_of_scope"} for text in UNRELATED]
    return write(tmp_path_factory.mktemp("examples") / "routes.jsonl", rows(CITIES) + unrelated)


@pytest.fixture(scope="module")
def test_file(examples):
    return write(examples.with_name("test.jsonl"), [*rows(["Paris"]), {"text": STRANGER, "label": None}])


@pytest.fixture(scope="module")
def folder(examples, minilm):
    train(examples, minilm, examples.with_name("router"))
    return examples.with_name("router")


@pytest.fixture(scope="module")
def swapped(examples):
    """Corrections that give most of the travel examples the wrong label."""
    wrong = [row | {"label": "weather"} for row in rows(CITIES[1:]) if row["label"] == "travel"]
    return write(
        examples.with_name("swapped.jsonl"), [*wrong, *({"text": c, "label": "travel"} for c in CITIES)]
    )


def test_distance_adds_to_the_probability_of_out_of_scope(folder, tmp_path):
    assert json.loads((folder / "router.json").read_text())["roundhouse_router"] == 2
    head, threshold = storage.read_head(folder)
    head.add_distance_score(head.centroids, weight=0.0, bias=-100.0)
    storage.write_head(shutil.copytree(folder, tmp_path / "off"), head, threshold, "", fine_tuned=False)
    router, without = load(folder), load(tmp_path / "off")

    assert router.info.labels == ("", "travel", "weather")
    assert router.info.fingerprint != without.info.fingerprint
    near, far = (
        1 - probs(router, text)[1] / probs(without, text)[1] for text in ("Find a hotel in Paris", STRANGER)
    )
    assert near < 0.1
    assert far > 0.5


@pytest.mark.parametrize("runtime", ["onnx", "compiled", "int8"])
def test_every_runtime_applies_the_distance_score(folder, monkeypatch, runtime):
    texts = ["Find a hotel in Paris", "Is Paris near the sea?", STRANGER]
    eager = load(folder)
    if runtime == "compiled":
        FakeGpu(monkeypatch, budget=16)
    options = {"quantization": "int8"} if runtime == "int8" else {"runtime": runtime}
    for _ in range(2 if runtime == "onnx" else 1):  # the second load is from the cache
        router = load(folder, **options)
        assert router.info.runtime == options.get("runtime", "eager")
        for text in texts:
            np.testing.assert_allclose(
                probs(router, text), probs(eager, text), atol=0.03 if runtime == "int8" else 1e-4
            )


def test_the_report_lists_held_out_mistakes_as_text(examples, minilm, tmp_path, capsys):
    mislabelled = write(tmp_path / "more.jsonl", [{"text": FORMULA, "label": "travel"}])
    train([examples, mislabelled], minilm, tmp_path / "router")
    [mistake] = [row for row in read_csv(tmp_path / "router/mistakes.csv") if FORMULA in row["text"]]
    assert (mistake["text"], mistake["label"], mistake["predicted"]) == (f"'{FORMULA}", "travel", "weather")
    printed = capsys.readouterr().out
    assert repr(FORMULA) in printed
    assert "\x1b" not in printed


def test_a_worse_router_does_not_replace_a_better_one(examples, swapped, test_file, folder, tmp_path, capsys):
    out = shutil.copytree(folder, tmp_path / "router")
    before = contents(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        train([examples, swapped], folder, out, "--test", test_file, "--fail-on-regression")
    assert (stopped.value.code, contents(tmp_path)) == (3, before)
    printed = capsys.readouterr()
    assert "In-scope accuracy fell from 100.00% to 50.00%" in printed.err
    assert "New mistakes         2\n" in printed.out

    train([examples, swapped], folder, out, "--test", test_file, "--tolerance", "50")
    assert decide(load(out), "Find a hotel in Paris") == "weather"
    wrong = {row["text"] for row in read_csv(out / "test_mistakes.csv")}
    assert wrong == {"Find a hotel in Paris", "Book me a flight to Paris"}

    train(
        examples, folder, tmp_path / "mended", "--test", test_file, "--baseline", out, "--fail-on-regression"
    )
    report = (tmp_path / "mended/report.txt").read_text(encoding="utf-8")
    assert "In-scope accuracy    100.0%        50.0%\n" in report
    assert "Fixed mistakes       2\n" in report


def test_a_comparison_that_cannot_be_made_fails_before_training(examples, test_file, folder, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RoundhouseError, match="need --test FILE"):
        train(examples, "./unread", folder, "--fail-on-regression")
    for options in (["--fail-on-regression"], ["--baseline", tmp_path]):
        with pytest.raises(RoundhouseError, match="holds no trained router to compare with"):
            train(examples, "./unread", out, "--test", test_file, *options)
    shutil.copy(folder / "router.json", tmp_path)
    with pytest.raises(RoundhouseError, match=r"head\.safetensors"):
        train(examples, "./unread", out, "--test", test_file, "--baseline", tmp_path)
    assert not out.exists()
