"""`roundhouse train-router`, and serving what it writes. The examples are model-labelled."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from app.encoders.router import storage
from app.errors import LoadError, RoundhouseError
from tests.encoders.training import decide, load, probs, train, write

pytestmark = pytest.mark.slow

TOPICS = ["gravity", "inflation", "evolution", "magnetism", "vaccines", "tides", "lightning", "memory"]
OFFER, DISMISSAL = "Shall I explain {} in detail?", "Is that enough about {} for today?"
ODD_LABEL = "$\\frac{$ <b>&天气\x1b"


def conversations():
    """Neither the turn nor the history says alone what yes means, and only the pause says what "so" does."""
    for index, topic in enumerate(TOPICS):
        offer, dismissal, pause = OFFER.format(topic), DISMISSAL.format(topic), 100 + 40 * index
        for text, history, label in [
            ("Yes.", offer, "deep"),
            ("No.", offer, "quick"),
            ("Yes.", dismissal, "quick"),
            ("No.", dismissal, "deep"),
        ]:
            yield {"text": text, "label": label, "history": history}
        yield {"text": "So...", "label": "quick", "features": [pause, 1]}
        yield {"text": "So...", "label": "deep", "features": [pause + 1500, 1]}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write(tmp_path_factory.mktemp("examples") / "voice.jsonl", conversations())


@pytest.fixture(scope="module")
def folder(examples, minilm):
    train(examples, minilm, examples.with_name("router"))
    return examples.with_name("router")


@pytest.fixture(scope="module")
def trained(folder):
    return load(folder)


@pytest.fixture(scope="module")
def fitted_at_load(examples, minilm):
    return load(minilm, examples=str(examples))


@pytest.fixture(params=["trained", "fitted_at_load"])
def router(request):
    return request.getfixturevalue(request.param)


def test_history_settles_what_the_turn_cannot(router):
    questions = [OFFER.format("volcanoes"), DISMISSAL.format("volcanoes")]
    assert [decide(router, "Yes.", history=question) for question in questions] == ["deep", "quick"]
    assert [decide(router, "No.", history=question) for question in questions] == ["quick", "deep"]


def test_features_settle_what_the_turn_cannot(router):
    assert [decide(router, "So...", features=(pause, 1)) for pause in (250, 1700)] == ["quick", "deep"]


def test_absent_features_are_the_training_mean(router):
    np.testing.assert_array_equal(probs(router, "So..."), probs(router, "So...", features=(990, 1)))


def test_the_router_says_what_it_learnt(trained, fitted_at_load, folder):
    manifest = json.loads((folder / "router.json").read_text())
    assert (trained.info.uses_history, trained.info.features) == (True, 2)
    assert manifest["roundhouse_router"] == 2
    assert 0.5 < trained.info.min_confidence == manifest["min_confidence"] < 1
    assert fitted_at_load.info.min_confidence is None


def test_a_fine_tuned_router_stands_alone_and_reports(tiny, tmp_path, capsys):
    rows = [{"text": f"{verb} {topic}", "label": verb} for topic in TOPICS for verb in ("sell", "study")]
    rows += [{"text": topic, "label": ODD_LABEL} for topic in TOPICS]
    rows += [{"text": f"sell {topic}", "label": ODD_LABEL} for topic in TOPICS]  # to be confused
    rows += [{"text": "qwer", "label": ""}]
    source, out = tiny(), tmp_path / "router"
    train(write(tmp_path / "rows.jsonl", rows), source, out, "--fine-tune", "--learning-rate", "0.001")

    before, after = (load_file(place / "model.safetensors") for place in (source, out / "encoder"))
    changed = {name for name, weight in before.items() if not weight.equal(after[name])}
    assert "encoder.layer.0.output.dense.weight" in changed
    shutil.rmtree(source)
    router = load(out.rename(tmp_path / "moved"), runtime="onnx")
    assert (router.info.runtime, decide(router, "qwer")) == ("onnx", "")

    printed = capsys.readouterr()
    assert "Fine-tuning" in printed.err
    assert (tmp_path / "moved/report.txt").read_text(encoding="utf-8") in printed.out
    assert "Too few rows to hold any out: (none of these)" in printed.out
    assert repr(ODD_LABEL) in printed.out
    assert repr(ODD_LABEL) in "".join(ElementTree.parse(tmp_path / "moved/report.svg").getroot().itertext())


@pytest.mark.parametrize("precision", [["--no-bf16"], ["--bf16"]])
def test_only_the_last_layers_are_fine_tuned(tiny, examples, tmp_path, precision):
    source, out = tiny(), tmp_path / "router"
    train(examples, source, out, "--fine-tune", "--layers", "1", *precision)
    before, after = (load_file(place / "model.safetensors") for place in (source, out / "encoder"))
    changed = {name for name, weight in before.items() if not weight.equal(after[name])}
    assert changed
    assert all(name.startswith("encoder.layer.1.") for name in changed)
    assert {weight.dtype for weight in after.values()} == {torch.float32}


def test_what_an_encoder_was_fine_tuned_on_is_never_held_out_later(tiny, examples, tmp_path, capsys):
    def held_out(source, out, *options):
        train(examples, source, tmp_path / out, *options)
        return int(re.search(r"Held-out rows +(\d+)", capsys.readouterr().out)[1])

    unseen = held_out(tiny(), "tuned", "--fine-tune")
    assert held_out(tmp_path / "tuned", "again") == held_out(tmp_path / "again", "third") == unseen
    assert held_out(tiny(), "plain") > unseen


def test_after_fine_tuning_the_head_learns_the_held_out_rows_too(tiny, tmp_path):
    rows = [{"text": f"{verb} {topic}", "label": verb} for topic in TOPICS for verb in ("sell", "study")]
    path, out = write(tmp_path / "rows.jsonl", rows), tmp_path / "router"
    train(path, tiny(), out, "--fine-tune")
    on_all_rows = load_file(out / "head.safetensors")["paths.0.weight"]
    train(path, out, tmp_path / "head only")
    torch.testing.assert_close(
        on_all_rows, load_file(tmp_path / "head only/head.safetensors")["paths.0.weight"]
    )


@pytest.mark.parametrize("name", ["notes.txt", "router.json", "encoder"])
def test_another_folder_is_never_overwritten(examples, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(LoadError, match="no part of a trained router"):
        train(examples, "./unread", tmp_path)
    assert [entry.name for entry in tmp_path.iterdir()] == [name]


def test_a_router_is_replaced_whole_or_not_at_all(folder, tmp_path):
    out = tmp_path / "router"
    out.mkdir()
    shutil.copy(folder / "router.json", out)
    with pytest.raises(KeyboardInterrupt), storage.staging_folder(out) as staging:
        (staging / "report.txt").write_text("half")
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == [out, out / "router.json"]

    (out / "mine.csv").touch()
    with pytest.raises(LoadError, match=r"mine\.csv"), storage.staging_folder(out):
        pass
    (out / "mine.csv").unlink()
    with storage.staging_folder(out) as staging:
        (staging / "report.txt").write_text("whole")
    assert sorted(tmp_path.rglob("*")) == [out, out / "report.txt"]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "router.json").write_text('{"roundhouse_router": 4}')
    with pytest.raises(LoadError, match="has format 4, and this version reads formats up to 3"):
        load(tmp_path)


def test_user_errors_give_the_cause(examples, tiny, tmp_path):
    with pytest.raises(RoundhouseError, match="need --fine-tune"):
        train(examples, "./unread", tmp_path / "out", "--epochs", "3")
    with pytest.raises(RoundhouseError, match="--layers is 3, and the encoder has only 2"):
        train(examples, tiny(), tmp_path / "out", "--fine-tune", "--layers", "3")
    with pytest.raises(RoundhouseError, match="cannot find separate layers in AlbertModel"):
        train(examples, tiny("albert"), tmp_path / "out", "--fine-tune", "--layers", "1")
    with pytest.raises(RoundhouseError, match="Not a directory"):
        train(examples, "./unread", examples)
    few = write(tmp_path / "few.jsonl", [{"text": label, "label": label} for label in "ab"])
    with pytest.raises(RoundhouseError, match="only one example"):
        train(few, tiny(), tmp_path / "out")
    assert not (tmp_path / "out").exists()
