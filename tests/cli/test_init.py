import re
import subprocess
import sys

from app.cli.config_file import read_config_file
from app.cli.resources import check_resources
from tests.cli.running import refusal, roundhouse


def test_the_config_is_valid_from_any_folder_fits_one_core_and_is_never_overwritten(tmp_path, monkeypatch):
    assert roundhouse("init", "new folder/", cwd=tmp_path).returncode == 0
    path = tmp_path / "new folder/serve_config.yaml"
    monkeypatch.chdir(tmp_path)
    file = read_config_file(path)
    assert file.warnings + check_resources(file, {"CPU": 1}) == []

    path.write_text("mine")
    assert "exists already" in refusal(roundhouse("init", cwd=path.parent))
    assert "Cannot write" in refusal(roundhouse("init", path / "below"))
    assert path.read_text() == "mine"


def test_every_commented_key_works_once_it_is_uncommented(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    roundhouse("init", cwd=tmp_path)
    path = tmp_path / "serve_config.yaml"
    path.write_text(re.sub(r"(?m)^( +)# (?= *\w+:)", r"\1", path.read_text()))
    for folder in ("adapters/sql", "more-adapters"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "routes.csv").write_text("text,label\nCount the orders,database\nHello,general\n")

    file = read_config_file(None)

    assert (list(file.models["roundhouse"].owners), file.warnings) == (["chat", "sql", "embed", "auto"], [])


def test_help_and_the_version_import_nothing_slow():
    code = "import sys, app.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"huggingface_hub", "numpy", "openai", "pydantic", "ray", "torch"} & set(loaded) == set()
    assert re.fullmatch(r"roundhouse \d+\.\d+\.\d+\n", roundhouse("--version").stdout)
