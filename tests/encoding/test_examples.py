import subprocess
import sys

import pytest

from app.encoding.examples import read_examples
from app.errors import LoadError

PLAIN = 'text,label\n"Hello, world",chat\nCafé sales by day,database\nasdf,\n'
EXPECTED = [("Hello, world", "chat"), ("Café sales by day", "database"), ("asdf", "")]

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
    "latin-1": (PLAIN.encode("latin-1"), "line 3 is not UTF-8"),
}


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
    code = "import sys, app.encoding.examples; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
