import pytest
from fastapi.testclient import TestClient

from app.config import parse_config
from app.errors import ConfigError, Overloaded
from app.http.application import create_app
from app.messages import Started
from tests.http.conftest import MODELS, make_gateway
from tests.http.scripts import QUESTION

FRIEND = "https://app.example"
CHAT = "/v1/chat/completions"


@pytest.fixture
def allowing(backend):
    def allowing(*origins):
        app = create_app(make_gateway(backend, cors_origins=list(origins)), "secret")
        return TestClient(app, headers={"Origin": FRIEND}, raise_server_exceptions=False)

    return allowing


@pytest.mark.parametrize(
    ("origins", "status", "allowed"),
    [([], 401, None), ([FRIEND], 200, FRIEND), (["*"], 200, "*"), (["https://other.example"], 400, None)],
)
def test_a_preflight_needs_a_listed_origin_and_no_key(allowing, origins, status, allowed):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    response = allowing(*origins).options(CHAT, headers=asking)

    assert (response.status_code, response.headers.get("Access-Control-Allow-Origin")) == (status, allowed)


def test_replies_and_errors_can_be_read_with_all_our_headers(allowing, backend):
    client, key = allowing(FRIEND), {"X-Api-Key": "secret"}
    backend.events[0] = Started("abc", 5, 2, steering="long;hash=1;scale=1.0")
    responses = [client.post(CHAT, json=QUESTION | {"model": "auto"}, headers=key), client.post(CHAT)]
    for failure in (Overloaded("Full.", 1, 1), KeyError()):
        backend.events = [failure]
        responses.append(client.post(CHAT, json=QUESTION, headers=key))

    assert [response.status_code for response in responses] == [200, 401, 429, 500]
    for response in responses:
        assert response.headers["Access-Control-Allow-Origin"] == FRIEND
        ours = {name for name in response.headers if name.startswith(("x-", "retry-"))}
        assert ours <= set(response.headers["Access-Control-Expose-Headers"].lower().split(", "))


def test_origins_of_any_scheme_and_host_are_taken():
    origins = ["*", "http://localhost:5173", "http://[::1]:8080", "https://a.example:80", "tauri://localhost"]
    assert parse_config({"models": MODELS, "cors_origins": origins}).cors_origins == origins


@pytest.mark.parametrize(
    ("origin", "advice"),
    [
        *[(FRIEND + rest, f"as '{FRIEND}'") for rest in ("/", "/chat", "?a", ":443")],
        (FRIEND.upper(), f"as '{FRIEND}'"),
        *[(text, "neither") for text in ("app.example", "https://*.example", "http://a@b", "null", "")],
    ],
)
def test_an_origin_that_would_never_match_is_refused(origin, advice):
    with pytest.raises(ConfigError, match=rf"args\.cors_origins\.0: .*{advice}"):
        parse_config({"models": MODELS, "cors_origins": [origin]})
