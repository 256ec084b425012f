"""Roundhouse as pip installs it, with no checkout in reach."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.servers import ROOT, start_server

pytestmark = pytest.mark.slow

ALONE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
HOSTILE = "raise SystemExit('the working folder has hidden Roundhouse')\n"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, *ALONE)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what a build may read, uncommitted changes too. Building leaves litter behind."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("app", "demos", "roundhouse"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml", "serve_config.yaml"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    outside = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Snapshot"]):
        run("git", *command, cwd=folder, env=outside)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, as `python -m build` does it."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-c", f"from setuptools import build_meta as b; b.build_sdist('{dist}')", cwd=source)
    pip("wheel", "--wheel-dir", dist, *dist.glob("*.tar.gz"))
    [wheel] = dist.glob("*.whl")
    return wheel


def test_the_wheel_and_a_git_url_install_all_of_the_package_and_nothing_else(source, wheel, tmp_path):
    expected = files_in(source / "app") | {
        f"defaults/demos/{adapter}/{name}": content
        for adapter in ("sql", "json")
        for name, content in files_in(source / "demos" / adapter).items()
    }
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "wheel")
    pip("install", "--no-compile", "--target", tmp_path / "git", f"git+{source.as_uri()}")

    assert {"py.typed", "defaults/serve_config.yaml", "defaults/demos/routes.csv"} < expected.keys()
    assert "defaults/demos/verbosity.gguf" in expected
    packages = {path.name for path in (tmp_path / "wheel").iterdir() if path.suffix != ".dist-info"}
    assert packages == {"app", "roundhouse"}
    for way in ("wheel", "git"):
        assert files_in(tmp_path / way / "roundhouse") == files_in(source / "roundhouse")
        installed = files_in(tmp_path / way / "app")
        assert installed.keys() == expected.keys()
        assert [name for name in expected if installed[name] != expected[name]] == []


def test_the_wheel_pulls_then_serves_its_demos_offline_beside_an_unrelated_app(wheel, tmp_path):
    venv, work, cache = tmp_path / "venv", tmp_path / "work", tmp_path / "cache"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python, roundhouse = venv / "bin/python", venv / "bin/roundhouse"
    pip("--python", python, "install", wheel)
    # Python reads no .pth file in a folder that one names, so the editable checkout stays out.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert run(python, "-I", "-c", "import app; print(app.__file__)").startswith(str(venv))
    work.mkdir()
    (work / "app.py").write_text(HOSTILE)
    run(python, "-c", "from roundhouse import LocalClient", cwd=work)

    run(roundhouse, "pull", cwd=work, env=os.environ | {"ROUNDHOUSE_CACHE": str(cache)})
    compiled = {*cache.glob("kernels/**/*.nbc"), *cache.glob("onnx/*/*.onnx")}
    assert {path.suffix for path in compiled} == {".nbc", ".onnx"}

    # `start_server` gives a config, of which only the port is passed on.
    script = 'cd "$1" && exec "$0" serve --port "$(sed -n "s/^ *port: //p" "$2")"'
    offline = {"HF_HUB_OFFLINE": "1", "ROUNDHOUSE_CACHE": str(cache)}
    with start_server({}, ("sh", "-c", script, roundhouse, work), **offline) as server:
        question = [{"role": "user", "content": "How many orders were placed in March?"}]
        reply = server.openai.chat.completions.create(model="auto", messages=question, temperature=0)
        assert (reply.model, reply.choices[0].message.content[:6]) == ("sql", "SELECT")
        assert server.status("chat")["adapter_states"]["sql"]["source"].startswith(str(venv))
        assert server.http.get("/").headers["Content-Type"].startswith("text/html")
    assert {*cache.glob("kernels/**/*.nbc"), *cache.glob("onnx/*/*.onnx")} == compiled
