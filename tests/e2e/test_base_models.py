"""Adapters and the models that they were made for, in a real server that is given another `source`."""

import shutil

import pytest

from tests.checkpoints import save_adapter, save_decoder
from tests.cli.running import refusal
from tests.e2e.test_teams import ask, command, run
from tests.servers import eventually, serve_file, start_server

pytestmark = pytest.mark.slow


def test_an_adapter_is_served_only_on_its_own_base(tmp_path):
    first, second = (
        save_decoder(tmp_path / name, seed=seed) for seed, name in enumerate(["first", "second"])
    )
    own, foreign = save_adapter(tmp_path / "own", first), save_adapter(tmp_path / "watched/foreign", second)
    ignored = {"source": str(foreign), "ignore_base_mismatch": True}

    def serve(source):
        chat = {"kind": "generator", "source": str(source), "kv_cache_gb": 0.05, "threads": 1}
        chat |= {"adapters": {"listed": str(foreign), "ignored": ignored}, "adapter_dir": str(foreign.parent)}
        document = serve_file({"chat": chat}, state_dir=str(tmp_path / "state"))
        return start_server(document, ROUNDHOUSE_ADMIN_KEY="admin")

    def load(server, **fields):
        body = {"lora_name": "loaded", "lora_path": str(foreign)} | fields
        return server.http.post("/v1/load_lora_adapter", json=body, headers={"Authorization": "Bearer admin"})

    def refused(server, *names):
        replies = {name: ask(server, name) for name in names}
        return {name: reply.json()["error"]["message"] for name, reply in replies.items() if reply.is_error}

    with serve(first) as server:
        eventually(lambda: ask(server, "ignored").is_success)
        causes = refused(server, "listed", "foreign", "ignored")
        assert causes.keys() == {"listed", "foreign"}
        assert all("was trained on" in cause for cause in causes.values())
        assert load(server).status_code == 400
        assert load(server, ignore_base_mismatch=True).status_code == 200
        assert "--ignore-base-mismatch" in refusal(command(server, "adapter", "push", "sql", foreign))
        run(server, "adapter", "push", "sql", foreign, "--ignore-base-mismatch")
        run(server, "adapter", "push", "sql", own)
        assert refused(server, "sql@1", "sql@2", "loaded") == {}

    shutil.rmtree(first)
    with serve(shutil.copytree(second, first)) as server:
        causes = refused(server, "listed", "foreign", "sql@1", "sql@2", "loaded")
        assert causes.keys() == {"sql@1", "sql@2", "loaded"}
        assert all("has other weights now" in cause for cause in causes.values())
        assert "'sql' cannot be served" in server.http.get("/status").text
        run(server, "adapter", "promote", "sql", "1", "--ignore-base-mismatch")
        assert refused(server, "sql", "sql@2").keys() == {"sql@2"}
