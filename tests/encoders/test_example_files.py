"""Several files of examples, and a test file, as `train-router` combines them."""

import pytest

from app.encoders.router.examples import LabelledText, read_examples
from app.encoders.training.example_files import read_example_files
from app.errors import LoadError
from tests.encoders.training import write


@pytest.fixture
def original(tmp_path):
    path = tmp_path / "routes.csv"
    path.write_text("text,label,history\ncafé hours,shop,\nyes,shop,Open?\nhello,chat,\nqwer,,\n", "utf-8")
    return path


def export(folder, *pairs, name="export.jsonl"):
    return write(folder / name, [{"text": text, "label": label} for text, label in pairs])


def test_a_later_file_corrects_an_earlier_one(original, tmp_path):
    later = export(tmp_path, ("cafe\u0301  hours", "chat"), ("hello", "chat"), ("yes", "chat"))
    files = read_example_files([original, later])
    assert sorted(files.training) == [
        LabelledText("cafe\u0301  hours", "chat"),
        LabelledText("hello", "chat"),
        LabelledText("qwer", ""),
        LabelledText("yes", "chat"),
        LabelledText("yes", "shop", "Open?"),  # after another history, it is another input
    ]
    assert files.notes == [f"{later} corrects the labels of 1 of the earlier examples."]
    assert LabelledText("café hours", "shop") in read_example_files([later, original]).training


def test_two_labels_in_one_file_are_a_conflict_until_a_later_file_settles_it(original, tmp_path):
    both = export(tmp_path, ("hi", "chat"), ("hi", "shop"))
    assert "'hi' has the labels ['chat', 'shop']" in read_example_files([original, both]).notes[0]
    files = read_example_files([original, both, export(tmp_path, ("hi", "chat"), name="last.jsonl")])
    assert [example.label for example in files.training if example.text == "hi"] == ["chat"]


@pytest.mark.parametrize("name", ["out_of_scope", "OUT_OF_SCOPE"])
def test_out_of_scope_is_the_empty_label(original, tmp_path, name):
    later = export(tmp_path, ("asdf", name), ("qwer", name), ("hello", "chat"))
    files = read_example_files([original, later])
    assert {example.text for example in files.training if not example.label} == {"asdf", "qwer"}
    assert files.notes == []
    assert read_examples(later)[0].label == name  # a config's `examples` keep their labels and fingerprint


def test_an_empty_export_adds_nothing(original, tmp_path):
    files = read_example_files([original, empty := export(tmp_path)])
    assert (files.training, files.notes) == (read_examples(original), [f"{empty} has no examples."])


def test_files_must_agree_with_each_other(original, tmp_path):
    with pytest.raises(LoadError, match=r"export\.jsonl: line 2 spells the label 'chat' as 'Chat'"):
        read_example_files([original], export(tmp_path, ("a", "shop"), ("b", "Chat")))
    one, two = (
        write(tmp_path / f"{n}.jsonl", [{"text": "a", "label": n, "features": [0] * n}]) for n in (1, 2)
    )
    with pytest.raises(LoadError, match=r"2\.jsonl: line 1 has 2 features"):
        read_example_files([one, two])
    with pytest.raises(LoadError, match="two labels or more, and there are 1"):
        read_example_files([export(tmp_path, ("a", ""), ("b", "out_of_scope"))])


def test_the_test_file_loses_the_rows_that_are_trained_on(original, tmp_path):
    files = read_example_files([original], export(tmp_path, ("hello", "shop"), ("rain?", "weather")))
    assert files.test == [LabelledText("rain?", "weather")]
    assert "leaves out 1 of its rows" in files.notes[0]
    assert "No training example has the labels ['weather']" in files.notes[1]
    with pytest.raises(LoadError, match="no rows but those that the router is trained on"):
        read_example_files([original], original)
