"""An adapter is trained and pushed, saved in a backup, and served by another server."""

import pytest

from tests.cli.running import refusal, roundhouse
from tests.servers import eventually, serve_file, start_server

pytestmark = pytest.mark.slow


def test_a_trained_adapter_outlasts_its_server_in_a_backup(tiny, tmp_path):
    def serving(folder):
        chat = {"kind": "generator", "source": tiny[0], "kv_cache_gb": 0.01}
        document = serve_file({"chat": chat}, state_dir=str(tmp_path / folder))
        return start_server(document, ROUNDHOUSE_ADMIN_KEY="admin")

    def run(*words):
        return roundhouse(*words, cwd=tmp_path, ROUNDHOUSE_ADMIN_KEY="admin", ROUNDHOUSE_URL=server.url)

    def answer():
        text, _, headers = server.chat("parrot", "Hello?")
        return text, headers["X-Model-Fingerprint"]

    (tmp_path / "rows.csv").write_text("prompt,expected\nHello?,Polly\n")
    with serving("first") as server:
        options = "--source", tiny[0], "--out", "run", "--learning-rate", 0.01, "--system", "Be a parrot."
        trained = run("train-adapter", "rows.csv", *options, "--push", "parrot")
        assert "parrot serves version 1." in trained.stdout, trained.stderr
        assert (before := answer())[0] == "Polly"
        saved = run("backup", "state.tar")
        assert (saved.returncode, saved.stderr) == (
            0,
            "",
        )  # so a backup leaves out nothing that a server keeps
        server.openai.files.create(file=("large.jsonl", bytes(2**25)), purpose="batch")
        with server.http.stream("GET", "/v1/backup", headers={"Authorization": "Bearer admin"}) as left:
            assert left.status_code == 200
        eventually(lambda: not list((tmp_path / "first/uploads").iterdir()))
        assert "Another server" in refusal(run("restore", "state.tar", "--state-dir", "first", "--replace"))

    assert "Pushed versions: 1." in run("restore", "state.tar", "--state-dir", "second").stdout
    (tmp_path / "first").rename(tmp_path / "gone")
    with serving("second") as server:
        assert answer() == before
