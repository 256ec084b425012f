import os
import subprocess
import sys

import pytest

from app.encoders.router.examples import LabelledText, conflict_warnings, read_examples
from app.errors import LoadError

PLAIN = 'text,label\n"Hello, world",chat\nCafé sales by day,database\nasdf,\n'
EXPECTED = [
    LabelledText("Hello, world", "chat"),
    LabelledText("Café sales by day", "database"),
    LabelledText("asdf", ""),
]

SAME = {
    "plain": PLAIN,
    "bom": "\ufeff" + PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "no last newline": PLAIN.rstrip(),
    "header case": PLAIN.replace("text,label", " Text , LABEL"),
    "title": "Routes, second draft\n\n" + PLAIN,
    "blank rows": PLAIN.replace("chat\n", "chat\n\n,\n  \n"),
    "header repeated": PLAIN.replace("chat\n", "chat\ntext,label\n"),
    "semicolons": "text;label\nHello, world;chat\nCafé sales by day;database\nasdf;\n",
    "tabs": "text\tlabel\nHello, world\tchat\nCafé sales by day\tdatabase\nasdf\t\n",
    "other columns": 'id,label,text\n1,chat, "Hello, world"\n2,database,Café sales by day\n3,,asdf\n',
}

REFUSED = {
    "no header": (b"hello,chat\n", "no line names the columns"),
    "empty": (b"", "no line names the columns"),
    "bare comma": (b'text,label\n"two\nlines",a\nHello, world,b\n', "line 4 should have 2 columns, not 3"),
    "no label column": (b"Title\ntext,label\nhello\n", "line 3 should have 2 columns, not 1"),
    "open quote": (b'text,label\nhi,a\n"hello,b\nbye,c\n', "line 3 is not valid CSV"),
    "no text": (b"text,label\nhi,a\n,b\n", "line 3 has the label 'b' but no text"),
    "label case": (b"text,label\nhi,chat\nyo,Chat\n", "line 3 spells the label 'chat' as 'Chat'"),
    "label period": (b"text,label\nhi,chat\nyo,chat.\n", "line 3 spells the label 'chat' as 'chat.'"),
    "one label": (b"text,label\nhi,chat\n", "two labels or more"),
    "column twice": (b"text,label,history,History\nhi,a,b,c\n", "no column twice"),
    "decimal comma": (b"text;label;features\nhi;a;0,5\n", "line 2 has the features '0,5'.*decimal point"),
    "feature count": (b"text,label,features\nhi,a,1 2\nyo,b,1\n", "line 3 has 1 features, and earlier.* 2"),
    "not finite": (b"text,label,features\nhi,a,nan\n", "line 2 has a feature that is not finite"),
    "latin-1": (PLAIN.encode("latin-1"), "line 3 is not UTF-8"),
}

WITH_CONTEXT = {
    "brackets.csv": 'text,label,history,features\nYes,deep,"Hi\nMore?","[0.5, -2]"\nBye,,,\n',
    "spaces.tsv": 'Features\tText\tLabel\tHistory\n0.5 -2\tYes\tdeep\t"Hi\nMore?"\n\tBye\t\t\n',
    "lists.jsonl": '{"text": "Yes", "label": "deep", "history": ["Hi", "More?"], "features": [0.5, -2]}\n'
    '{"text": "Bye", "label": null}',
    "BOM.JSONL": '\ufeff{"Text": "Yes", "Label": "deep", "History": "Hi\\nMore?", "Features": "0.5, -2"}\r\n'
    '\r\n{"id": 2, "text": "Bye", "label": "", "features": []}\r\n',
}

REFUSED_JSON = {
    '{"text": "hi",': "is not JSON",
    '[{"text": "hi", "label": "a"}]': "should be one object",
    '{"text": "hi"}': "keys 'text' and 'label'",
    '{"text": "hi", "label": ["a", "b"]}': "label that is not a string",
    '{"text": "\\ud800", "label": "a"}': "text that is not a string",
    '{"text": "hi", "label": "a", "history": [{"role": "user"}]}': "history that is not a string",
    '{"text": "hi", "label": "a", "features": {"pause": 1}}': "has the features",
}


@pytest.mark.parametrize("name", WITH_CONTEXT)
def test_history_and_features(tmp_path, name):
    (tmp_path / name).write_bytes(WITH_CONTEXT[name].encode())
    assert read_examples(tmp_path / name) == [
        LabelledText("Yes", "deep", "Hi\nMore?", (0.5, -2)),
        LabelledText("Bye", ""),
    ]


@pytest.mark.parametrize(("line", "cause"), REFUSED_JSON.items())
def test_json_errors_name_the_line_and_the_cause(tmp_path, line, cause):
    (tmp_path / "routes.jsonl").write_text(f'{{"text": "yo", "label": 1}}\n\n{line}\n')
    with pytest.raises(LoadError, match=f"line 3 .*{cause}"):
        read_examples(tmp_path / "routes.jsonl")


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_files_as_people_save_them(tmp_path, content):
    path = tmp_path / "routes.csv"
    path.write_bytes(content.encode())
    assert read_examples(path) == EXPECTED


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_errors_name_the_line_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "routes.csv"
    path.write_bytes(content)
    with pytest.raises(LoadError, match=f"routes.csv: .*{cause}"):
        read_examples(path)


def test_a_missing_file_is_named_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoadError, match=f"{tmp_path}/routes.csv cannot be read"):
        read_examples("routes.csv")


def test_reading_examples_needs_no_torch():
    code = "import sys, app.encoders.router.examples; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_importing_any_encoder_module_turns_off_onnx_runtimes_telemetry():
    code = "import os, app.encoders.router.examples; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"


def test_a_label_in_two_normal_forms_is_one_label(tmp_path):
    (path := tmp_path / "routes.csv").write_text("text,label\na,caf\u00e9\nb,cafe\u0301\nc,chat\n")
    assert [example.label for example in read_examples(path)] == ["caf\u00e9", "caf\u00e9", "chat"]


def test_a_text_under_two_labels_is_named():
    assert conflict_warnings(EXPECTED * 2) == ()
    [warning] = conflict_warnings([*EXPECTED, LabelledText("Hello, world", "database")])
    assert "'Hello, world' has the labels ['chat', 'database']" in warning
