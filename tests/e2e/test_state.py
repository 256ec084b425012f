"""With no settings, a server keeps its state to itself and across restarts, and is not open by accident."""

import re
import signal
from contextlib import contextmanager, suppress

import httpx
import pytest

from app.registry.keys import STALE_AFTER_S
from cluster.local import local_cluster, signal_all
from tests.cli.running import refusal, roundhouse
from tests.grpc.client import Client, fails
from tests.servers import (
    FAR,
    RAY_SERVE_RUN,
    ROUNDHOUSE,
    eventually,
    free_port,
    serve_file,
    start_server,
    title,
)

pytestmark = pytest.mark.slow

ADMIN = {"Authorization": "Bearer admin"}


def serving(path, document, command=ROUNDHOUSE, host="127.0.0.1", **options):
    """Serve a config at a fixed path, with the default folders beside it."""
    script = f'cat "$0" >"{path}"; exec {" ".join(map(str, command))} "{path}"'  # $0 is `start_server`'s file
    variables = {"ROUNDHOUSE_DATA": str(path.parent / "data"), "ROUNDHOUSE_ADMIN_KEY": "admin"} | options
    return start_server(document | {"http_options": {"host": host}}, ("sh", "-c", script), **variables)


@contextmanager
def stopped(processes):
    signal_all(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(processes, signal.SIGCONT)


def test_state_outlasts_a_registry_a_restart_an_edit_and_a_change_of_command(tiny, tmp_path):
    path, chat = tmp_path / "my.yaml", {"kind": "generator", "source": tiny[0], "kv_cache_gb": 0.01}
    with serving(path, serve_file({"chat": chat})) as server:
        [folder] = eventually(lambda: re.findall(r"Ready at .* \(state in (.+)\)", server.output))
        pushed = roundhouse(
            "adapter", "push", "sql", tiny[1][0], "--url", server.url, ROUNDHOUSE_ADMIN_KEY="admin"
        )
        assert (pushed.returncode, pushed.stderr) == (0, "")
        signal_all(server.replicas("registry"), signal.SIGKILL)

        second = roundhouse("serve", path, "--port", free_port(), ROUNDHOUSE_DATA=str(tmp_path / "data"))
        assert f"is using the state in {folder}." in refusal(second)
        eventually(lambda: server.http.get("/metrics").status_code == 200, timeout=120)
        key = server.http.post("/v1/keys", json={"name": "team"}, headers=ADMIN).json()["key"]

    with serving(path, serve_file({"chat": chat} | FAR), RAY_SERVE_RUN) as server:
        body = {"model": "sql", "prompt": "Hi", "max_tokens": 1}
        replies = [
            server.http.post("/v1/completions", json=body, headers={"X-Api-Key": k}) for k in ("", key)
        ]
        assert [reply.status_code for reply in replies] == [401, 200]
        assert f"The state is kept in {folder}" in server.output

        second = roundhouse("serve", "--model", tiny[0], "--port", free_port(), "--state-dir", folder)
        assert "Another server" in refusal(second)


@pytest.mark.parametrize("command", [ROUNDHOUSE, RAY_SERVE_RUN], ids=["ours", "rays"])
def test_a_server_with_no_key_does_not_serve_beyond_loopback(tmp_path, command):
    options = {"host": "0.0.0.0", "wait_for": None, "ROUNDHOUSE_ADMIN_KEY": ""}
    with serving(tmp_path / "my.yaml", serve_file(FAR), command, **options) as server:
        eventually(lambda: "The server has no key, so on 0.0.0.0" in server.output, timeout=300)
        with suppress(httpx.TransportError):
            assert not server.http.get("/v1/models", timeout=5).is_success


def test_once_a_second_node_joins_changes_are_refused_and_a_redeploy_loses_nothing(monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_ADMIN_KEY", "admin")
    address = {"http_options": {"port": free_port()}}
    with local_cluster(workers=0) as cluster:
        url = cluster.deploy(serve_file(FAR) | address)
        with httpx.Client(base_url=url, headers=ADMIN, timeout=60, trust_env=False) as http:

            def status():
                with suppress(httpx.HTTPError):
                    return http.get("/status").raise_for_status().json()

            assert eventually(status, timeout=300)["persistent"]
            http.post("/v1/keys", json={"name": "early"}).raise_for_status()
            cluster.add_worker()
            cluster.deploy(serve_file(FAR | {"more": FAR["far"]}) | address)
            eventually(lambda: (now := status()) and "more" in now["models"] and not now["persistent"], 300)

            upload = http.post("/v1/files", files={"file": b"{}"}, data={"purpose": "batch"})
            for reply in (upload, http.post("/v1/keys", json={"name": "late"})):
                assert (reply.status_code, "only one of the cluster's nodes" in reply.text) == (403, True)
            assert "Set `state_dir`" in status()["warnings"][0]
            assert http.delete("/v1/keys/early").json()["revoked"]


@pytest.fixture(scope="module")
def exposed(tmp_path_factory):
    """A server on every interface, with two ingress replicas and only the admin key."""
    ingress = {"name": "ingress", "num_replicas": 2, "health_check_timeout_s": 300}
    document = serve_file(FAR, [ingress], grpc_port=free_port())
    with serving(tmp_path_factory.mktemp("exposed") / "my.yaml", document, host="0.0.0.0") as server:
        eventually(lambda: server.http.get("/status", headers=ADMIN).json()["ingress_replicas"] == 2)
        yield server


def test_purging_the_last_key_does_not_open_a_server_beyond_loopback(exposed):
    exposed.http.post("/v1/keys", json={"name": "team"}, headers=ADMIN).raise_for_status()
    exposed.http.delete("/v1/keys/team?purge=true", headers=ADMIN).raise_for_status()
    assert exposed.http.get("/v1/models").status_code == 401
    with fails("UNAUTHENTICATED"):
        Client(exposed.grpc_port).Status()


def test_a_revocation_that_an_ingress_misses_is_reported_and_soon_stops_mattering(exposed):
    key = exposed.http.post("/v1/keys", json={"name": "team"}, headers=ADMIN).json()["key"]
    exposed.http.post("/v1/keys", json={"name": "other"}, headers=ADMIN).raise_for_status()

    def revoke():
        with suppress(httpx.TimeoutException):  # it went to the replica that is stopped
            return exposed.http.delete("/v1/keys/other", headers=ADMIN, timeout=15).json()

    with stopped(exposed.replicas("ingress")[:1]):
        assert eventually(revoke, timeout=200)["unconfirmed_replicas"] == 1
    eventually(lambda: revoke()["unconfirmed_replicas"] == 0)

    def statuses():
        return [exposed.http.get("/v1/models", headers={"X-Api-Key": k}).status_code for k in (key, "admin")]

    controllers = [process for process in exposed.processes() if "ServeController" in title(process)]
    with stopped(controllers + exposed.replicas("registry")):  # so that the registry is not replaced
        assert statuses() == [200, 200]
        eventually(lambda: statuses() == [503, 200], timeout=2 * STALE_AFTER_S, pause=1)
    eventually(lambda: statuses() == [200, 200], timeout=200, pause=1)
