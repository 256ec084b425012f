"""Images on each route: what the model is asked, which model that is, and what is fetched."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from app.config import ImagesConfig, RemoteConfig, Routing
from app.gateway import images
from app.gateway.routing import RouteDecision, for_images
from app.messages import ImageInput
from app.messages.images import split_content
from app.remote.bodies import translate
from tests.http.conftest import MODELS, READY, make_gateway

URL = "data:image/png;base64,aGk="
IMAGE = ImageInput(URL)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
EXPECTED = [("user", ["a\nb", IMAGE, IMAGE, "c"]), ("assistant", []), ("tool", ["d", IMAGE])]


def parts(*content, text="text", image=None):
    image = image or {"type": "image_url", "image_url": {"url": URL}}
    return [image if each is IMAGE else {"type": text, "text": each} for each in content]


def linking(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]


def shown(prompt):
    return [(each["role"], split_content(each["content"], prompt.images)) for each in prompt.messages]


MESSAGES = [
    {"role": "user", "content": parts("a", "b", IMAGE, IMAGE, "c")},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": parts("d", IMAGE)},
]


def test_chat_completions_and_tokenize(client, chat, backend):
    assert chat(messages=MESSAGES).status_code == 200
    assert client.post("/tokenize", json={"model": "chat", "messages": MESSAGES}).status_code == 200
    assert shown(backend.requests[0].prompt) == shown(backend.requests[1][1]) == EXPECTED


def test_anthropic_messages(anthropic_sdk, backend):
    result = {"type": "tool_result", "tool_use_id": "1", "content": parts("d", IMAGE, image=BLOCK)}
    messages = [
        {"role": "user", "content": parts("a", "b", IMAGE, IMAGE, "c", image=BLOCK)},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    anthropic_sdk.messages.create(model="chat", max_tokens=5, messages=messages)
    assert shown(backend.requests[0].prompt) == EXPECTED


def test_responses_and_their_stored_history(openai_sdk, backend):
    form = {"text": "input_text", "image": {"type": "input_image", "image_url": URL}}
    items = [
        {"role": "user", "content": parts("a", "b", IMAGE, IMAGE, "c", **form)},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": parts("d", IMAGE, **form)},
    ]
    first = openai_sdk.responses.create(model="chat", input=items, store=True)
    openai_sdk.responses.create(model="chat", input="And?", previous_response_id=first.id)
    assert shown(backend.requests[0].prompt) == shown(backend.requests[1].prompt)[:3] == EXPECTED


def test_a_remote_model_gets_images_as_they_came(chat, backend):
    image = {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}
    messages = [{"role": "user", "content": parts("a", IMAGE, "b", image=image)}]
    chat(messages=messages)
    assert (
        translate(backend.requests[0], RemoteConfig(base_url="http://x", model="m"))[1]["messages"]
        == messages
    )


def test_a_router_reads_the_text_alone(chat, backend):
    assert chat(model="auto", messages=MESSAGES).json()["model"] == "sql"
    assert backend.requests[0].texts == ["a\nb\nc"]


@pytest.mark.parametrize(("sighted", "models"), [("abcd", "abc"), ("cd", "c"), ("d", "d")])
def test_a_route_keeps_only_the_models_that_can_see(sighted, models):
    routing = Routing(routes={"x": {"model": "a", "fallbacks": ["b", "c"]}}, default="d")
    decision = RouteDecision("x", 1, True, routing.routes["x"])
    assert for_images(decision, routing, sighted.__contains__).route.models == list(models)


@pytest.mark.parametrize(
    ("model", "message"), [("sql", "model 'sql' takes text only"), ("outer", "no model of")]
)
def test_a_model_that_cannot_see_is_not_asked(client, chat, backend, model, message):
    client.app.state.gateway.view.states["chat"] = replace(
        READY, info=replace(READY.info, takes_images=False)
    )
    reply = chat(model=model, messages=MESSAGES)
    assert (reply.status_code, message in reply.text) == (400, True)
    assert not any(hasattr(each, "prompt") for each in backend.requests)


def test_a_router_skips_a_model_whose_config_allows_no_images(client, chat, backend):
    blind = MODELS["chat"] | {"images": {"max_per_request": 0}}
    models = MODELS | {"chat": blind, "judge": {"kind": "generator", "source": "org/base"}}
    models["auto"] = MODELS["auto"] | {"default": "judge"}
    client.app.state.gateway = make_gateway(backend, models=models)
    assert chat(model="auto", messages=MESSAGES).json()["model"] == "judge"


def test_too_many_images_are_refused(chat):
    reply = chat(messages=[{"role": "user", "content": parts(*[IMAGE] * 65)}])
    assert "65 images, and `images.max_per_request` is 64" in reply.json()["error"]["message"]


@pytest.fixture
def site():
    """Starts a server on loopback, and returns its host and the paths that it was asked for."""
    servers, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            path, _, location = self.path.partition("?to=")
            location = "/loop" if path == "/loop" else location
            self.send_response(302 if location else 404 if path == "/missing" else 200)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(b"x" * 2**15 if path == "/large" else b"file")
            if path == "/slow":
                done.wait(30)

        def log_message(self, *_):
            pass

    def site():
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"127.0.0.1:{server.server_port}", server.paths

    yield site
    done.set()
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def fetch(connect):
    def fetch(url, hosts):
        client = connect(max_request_mib=0.02)
        models = client.app.state.gateway.config.models
        models["chat"] = models["chat"].model_copy(update={"images": ImagesConfig(allowed_hosts=hosts)})
        return client.post("/v1/chat/completions", json={"model": "chat", "messages": linking(url)})

    return fetch


def test_an_image_is_fetched_through_redirects_among_allowed_hosts(site, fetch, backend):
    (first, _), (second, paths) = site(), site()
    assert fetch(f"http://{first}/?to=http://{second}/?to=/image", [first, second]).status_code == 200
    assert ([each.fetched for each in backend.requests[0].prompt.shown_images()], paths[-1]) == (
        [b"file"],
        "/image",
    )


def test_no_other_host_or_port_is_contacted(site, fetch):
    (allowed, _), (other, paths) = site(), site()
    assert "not in this model's `images.allowed_hosts`" in fetch(f"http://{other}/", []).text
    for url in f"http://{other}/", f"http://{allowed}@{other}/", f"http://{allowed}/?to=http://{other}/":
        assert "not in this model's" in fetch(url, [allowed, "127.0.0.1"]).text
    assert not paths


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://{}/large", "over the limit of 0.02 MiB"),
        ("http://{}/slow", "not fetched within 0.5 s"),
        ("http://{}/loop", "redirected over 5 times"),
        ("http://{}/missing", "answered 404"),
        ("http://{}/?to=file:///image.png", "must begin with"),
        ("image.png", "must begin with"),
        ("http://[", "must begin with"),
    ],
)
def test_a_fetch_that_fails_says_why(site, fetch, monkeypatch, url, message):
    monkeypatch.setattr(images, "FETCH_TIMEOUT_S", 0.5 if "slow" in url else 60)
    host, _ = site()
    reply = fetch(url.format(host), [host])
    assert (reply.status_code, message in reply.text) == (400, True)
