"""Who can reach a server that has no key."""

import pytest
from fastapi.testclient import TestClient

from app.config import parse_config
from app.errors import LoadError
from app.http.application import create_app
from app.registry.keys import check_exposure, environment_keys
from tests.http.conftest import MODELS, make_gateway

CONFIG = parse_config({"models": MODELS})


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "", None])
def test_beyond_loopback_a_server_needs_a_key_or_allow_anonymous(host):
    with pytest.raises(LoadError, match="allow_anonymous"):
        check_exposure(CONFIG, host, has_key=False)
    assert check_exposure(CONFIG, host, has_key=True)
    assert not check_exposure(CONFIG.model_copy(update={"allow_anonymous": True}), host, has_key=False)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_it_needs_none(host):
    assert not check_exposure(CONFIG, host, has_key=False)


def test_a_blank_variable_is_no_key():
    assert environment_keys({"ROUNDHOUSE_API_KEY": " ", "ROUNDHOUSE_ADMIN_KEY": "a\n"}) == (None, "a")


def test_beyond_loopback_a_server_stays_closed_while_it_has_no_teams_key(backend):
    client = TestClient(create_app(make_gateway(backend), None, "admin", is_exposed=True))
    replies = [client.get("/v1/models", headers={"X-Api-Key": key}) for key in ("", "other", "admin")]
    assert [reply.status_code for reply in replies] == [401, 401, 200]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[(host, 200) for host in ("localhost:8000", "app.localhost", "127.0.0.1", "[::1]:80", "192.0.2.1")],
        *[(host, 400) for host in ("rebound.example", "localhost.example", "127.0.0.1.example:8000")],
    ],
)
def test_without_keys_only_localhost_and_addresses_are_answered(connect, host, status):
    headers = {"Host": host, "X-Api-Key": "secret"}
    assert {connect().get(path, headers=headers).status_code for path in ("/", "/v1/models")} == {status}
    assert connect().get("/ready", headers=headers).status_code == 200
    assert connect("secret").get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "origins", "status"),
    [
        ({"Origin": "http://localhost"}, [], 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, [], 200),
        ({"Origin": "https://other.example"}, ["https://other.example"], 200),
        ({"Origin": "https://other.example"}, ["*"], 200),
        ({"Origin": "https://other.example"}, ["https://friend.example"], 403),
        ({"Origin": "https://other.example", "Authorization": "Bearer none"}, [], 403),
        ({"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}, [], 403),
        ({"Origin": "null"}, [], 403),
    ],
)
def test_without_keys_only_our_pages_and_listed_ones_are_answered(backend, headers, origins, status):
    client = TestClient(create_app(make_gateway(backend, cors_origins=origins), None), headers=headers)
    assert client.post("/v1/embeddings", json={"input": "Hi"}).status_code == status
    if status == 403:
        assert client.post("/v1/files", files={"file": b"{}"}, data={"purpose": "batch"}).status_code == 403
        assert backend.requests == []
