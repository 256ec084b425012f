"""`status` and `chat` against a stand-in, for what a real server cannot be made to say."""

import json
from contextlib import contextmanager

import pytest

from app.cli.commands.chat import _chat_loop
from app.cli.connection import Connection
from app.cli.conversation import Conversation
from app.errors import ConfigError, RemoteError
from tests.cli.running import refusal, roundhouse, stand_in
from tests.console.conftest import Site
from tests.http.conftest import ScriptedBackend, make_gateway
from tests.servers import free_port

JSON = {"Content-Type": "application/json"}
EVENTS = {"Content-Type": "text/event-stream"}
STATUS = {
    "models": {
        "chat": {"kind": "generator", "state": "ready", "adapters": {"sql": "f"}},
        "embed": {"kind": "embedder", "state": "failed", "load_error": "It is \x1b[31mbroken."},
        "auto": {"kind": "router", "state": "ready", "routing": {"default": {"model": "chat"}}},
    }
}


@contextmanager
def saying(*deltas, finish="stop"):
    """Gives the URL, and the requests that arrive."""
    requests = []

    def answer(path, body):
        if not body:
            return 503 if path == "/ready" else 200, JSON, json.dumps(STATUS).encode()
        requests.append(json.loads(body))
        choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
        events = [f"data: {json.dumps({'model': 'sql', 'choices': [choice]})}\n\n" for choice in choices]
        return (
            200,
            EVENTS | {"X-Route-Label": "d%C3%A9%1B", "X-Route-Confidence": "0.9"},
            "".join(events).encode(),
        )

    with stand_in(answer) as url:
        yield url, requests


def test_no_control_sequence_reaches_the_terminal_and_only_the_answer_is_piped():
    pieces = ["a\x1b", "]52;c;eA==\x07\x9b2J\r\n\t", "\u202eé"]
    with saying({"reasoning_content": "Hm\x1b[2J"}, *({"content": p} for p in pieces)) as (url, requests):
        result = roundhouse("chat", "--url", url, "Sum", "up:", "-", stdin="\ufeffone\r\ntwo\r\n")

    assert result.stdout == "a\\x1b]52;c;eA==\\x07\\x9b2J\n\t\\u202eé\n"
    assert result.stderr == "[auto -> sql: dé\\x1b, confidence 0.9]\n[thinking] Hm\\x1b[2J\n\n"
    assert requests[0]["messages"] == [{"role": "user", "content": "Sum up:\n\none\ntwo"}]


def test_a_conversation_remembers_switches_forgets_and_outlives_a_mistake(monkeypatch, capsys):
    lines = iter(["one", "/model embed", "/model sql", "", "two", "/clear", "three", "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    with saying({"content": "Yes"}) as (url, requests):
        _chat_loop(Conversation(Connection(url), None, "Be brief", {}))

    assert [(r["model"], [m["content"] for m in r["messages"]]) for r in requests] == [
        ("auto", ["Be brief", "one"]),
        ("sql", ["Be brief", "one", "Yes", "two"]),
        ("sql", ["Be brief", "three"]),
    ]
    assert "No model 'embed' chats here. Choose from auto, chat, sql." in capsys.readouterr().err


def test_an_answer_that_breaks_off_is_an_error():
    with saying({"content": "Ye"}, finish=None) as (url, _), pytest.raises(RemoteError, match="broke off"):
        Conversation(Connection(url), "sql", None, {}).ask("Well?")


def test_an_error_in_the_stream_is_shown():
    error = 200, EVENTS, b'data: {"error": {"message": "The replica died."}}\n\n'
    server = stand_in(lambda _, body: error if body else (200, JSON, json.dumps(STATUS).encode()))
    with server as url, pytest.raises(RemoteError, match="The replica died"):
        Conversation(Connection(url), "sql", None, {}).ask("Well?")


@pytest.mark.parametrize(
    ("key", "admin_key", "advice"),
    [
        ("", "admin", "needs a key. Set ROUNDHOUSE_API_KEY"),
        ("guess", "admin", "refused the key in ROUNDHOUSE_API_KEY"),
        ("secret", "admin", "needs the admin key of .* Set ROUNDHOUSE_ADMIN_KEY"),
        ("secret", None, "Start it with ROUNDHOUSE_ADMIN_KEY set"),
    ],
)
def test_a_refused_key_names_the_variable_to_set(monkeypatch, key, admin_key, advice):
    monkeypatch.setenv("ROUNDHOUSE_API_KEY", key)
    site = Site(make_gateway(ScriptedBackend()), "secret", "", admin_key)
    try:
        with pytest.raises(RemoteError, match=advice):
            Connection(site.url).request("GET", "/v1/keys")
    finally:
        site.stop()


def test_status_exits_with_3_and_the_cause_while_a_model_is_down():
    with saying() as (url, _):
        result = roundhouse("status", "--url", url)
    assert result.returncode == 3
    assert result.stdout.endswith(f"embed: It is \\x1b[31mbroken.\n{url} is not ready.\n")


@pytest.mark.parametrize("command", ["status", "chat"])
def test_no_server_is_one_line(command):
    url = f"http://127.0.0.1:{free_port()}"
    assert refusal(roundhouse(command, "--url", url)).startswith(
        f"No server answers at {url} (Connection ref"
    )


@pytest.mark.parametrize(
    "reply", [(404, {}, b""), (200, {}, b"<html>"), (200, JSON, b"{"), (200, JSON, b"[]")]
)
def test_another_program_on_the_port_is_told_apart(reply):
    with stand_in(lambda *_: reply) as url, pytest.raises(RemoteError, match="not as Roundhouse"):
        Connection(url).status()


@pytest.mark.parametrize("url", ["localhost:81", " http://localhost:81/ ", "HTTP://localhost:81/v1/#chat"])
def test_a_url_is_read_as_people_paste_it(url):
    assert Connection(url).url == "http://localhost:81"


@pytest.mark.parametrize(
    "url", ["", ":81", "8000", "ftp://localhost", "localhost:port", "http://[::1", "a b"]
)
def test_what_is_no_url_is_refused(url):
    with pytest.raises(ConfigError, match="not a server's URL"):
        Connection(url)
