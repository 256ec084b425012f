"""SmolVLM behind a real server, with an adapter that is trained here. tests/images has the other families."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from PIL import Image
from transformers import AutoProcessor

from roundhouse import LocalClient
from tests.cli.running import roundhouse, stand_in
from tests.e2e.shapes import NAMES, QUESTION, SMOLVLM, draw, train
from tests.grpc.client import Client
from tests.images.models import data_url, file_of, reference, user
from tests.servers import MINILM, ROOT, eventually, free_port, serve_file, start_server

pytestmark = pytest.mark.slow

SHAPES = {name: draw(name, seed="unseen") for name in NAMES}
ALPHA, ECHO = (file_of(SHAPES[name]) for name in ("Alpha", "Echo"))
SCREENSHOT = Image.open(ROOT / "docs/console.png").crop((0, 0, 800, 200))  # a row of four tiles
SQL = "Write a SQL query to count the tickets per city."


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return str(train(tmp_path_factory.mktemp("shapes")))


@pytest.fixture(scope="module")
def site():
    """Gives the URL of a server of images that is also a remote model, and the bodies posted to it."""
    posted = []

    def answer(path, body):
        if body:
            posted.append(json.loads(body))
            chunk = {"choices": [{"index": 0, "delta": {"content": "Seen"}, "finish_reason": "stop"}]}
            events = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
            return 200, {"Content-Type": "text/event-stream"}, events.encode()
        _, _, location = path.partition("?to=")
        return (302, {"Location": location}, b"") if location else (200, {}, ECHO)

    with stand_in(answer) as url:
        yield url, posted


@pytest.fixture(scope="module")
def settings(adapter, tmp_path_factory):
    return {"adapters": {"shapes": adapter}, "disk_cache": {"path": str(tmp_path_factory.mktemp("blocks"))}}


@pytest.fixture(scope="module")
def seeing(settings, site, tiny):
    images = {"allowed_hosts": [site[0].removeprefix("http://")], "max_per_request": 3, "max_pixels": 10**6}
    routes = {"database": {"model": "blind", "fallbacks": ["far"]}}
    models = {
        "chat": {"kind": "generator", "source": SMOLVLM, "images": images} | settings,
        "blind": {"kind": "generator", "source": tiny[0], "kv_cache_gb": 0.01},
        "far": {"kind": "remote", "model": "theirs", "base_url": site[0]},
        "auto": {"kind": "router", "source": MINILM, "examples": "demos/routes.csv"}
        | {"routes": routes, "default": "shapes"},
    }
    with start_server(serve_file(models, grpc_port=free_port())) as server:
        yield server


def body(model, *messages):
    return {"model": model, "messages": list(messages), "temperature": 0, "max_tokens": 8}


def post(server, model, *messages, **fields):
    return server.http.post("/v1/chat/completions", json=body(model, *messages) | fields).json()


def text(reply):
    return reply["choices"][0]["message"]["content"].strip()


def linking(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": url}, *user(QUESTION)["content"]]}


def test_one_batch_gives_the_tokens_of_transformers_and_peft(seeing, adapter):
    cases = [
        ("chat", user(SCREENSHOT, "What is this?")),
        ("chat", user("What is the capital of France?")),
        ("shapes", user(SCREENSHOT, "and", SHAPES["Delta"], "What are these?")),
    ]
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda case: post(seeing, *case, return_token_ids=True), cases))
    for (model, message), reply in zip(cases, replies, strict=True):
        own = adapter if model == "shapes" else None
        processor = AutoProcessor.from_pretrained(own or SMOLVLM)
        prompt, tokens, _ = reference(SMOLVLM, [message], own, processor=processor)
        assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["token_ids"]) == (len(prompt), tokens)
        counted = seeing.http.post("/tokenize", json={"model": model, "messages": [message]})
        assert counted.json()["tokens"] == prompt


def test_the_adapter_answers_as_trained_on_every_api(seeing):
    assert [text(post(seeing, "shapes", user(image, QUESTION))) for image in SHAPES.values()] == list(NAMES)

    parts = [{"type": "input_image", "image_url": data_url(ALPHA)}, {"type": "input_text", "text": QUESTION}]
    response = seeing.openai.responses.create(
        model="shapes", input=[{"role": "user", "content": parts}], temperature=0
    )
    assert response.output_text.strip() == "Alpha"

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(ECHO).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    with anthropic.Anthropic(base_url=seeing.url, api_key="none") as client:
        message = client.messages.create(
            model="shapes",
            messages=[{"role": "user", "content": blocks}],
            max_tokens=8,
            extra_body={"top_k": 1},
        )
    assert message.content[0].text.strip() == "Echo"

    asked = {"Messages": [{"role": "user", "content": QUESTION}], "Images": [source["data"]]}
    assert Client(seeing.grpc_port).Predict(ModelIdentity="shapes", **asked).message.strip() == b"Echo"


def test_the_commands(seeing, tmp_path):
    def run(*arguments):
        result = roundhouse(*arguments, "--url", seeing.url, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    for name, image in SHAPES.items():
        image.save(tmp_path / f"{name}.jpg")
    assert (
        run("chat", "-m", "shapes", "--temperature", 0, "--image", "Delta.jpg", QUESTION).strip() == "Delta"
    )

    rows = [{"image": f"{name}.jpg", "prompt": QUESTION, "expected": name} for name in NAMES]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    [scores] = json.loads(run("eval", "rows.json", "shapes", "--json"))["models"]
    assert (scores["exact_match"], scores["loss_rows"]) == (100, 3)

    line = {"custom_id": "1", "url": "/v1/chat/completions", "body": body("shapes", user(ALPHA, QUESTION))}
    (tmp_path / "lines.jsonl").write_text(json.dumps(line))
    run("batch", "lines.jsonl")
    assert text(json.loads((tmp_path / "lines.results.jsonl").read_text())["response"]["body"]) == "Alpha"


def test_a_second_question_reuses_the_image_in_memory_and_on_disk(seeing, settings):
    post(seeing, "chat", user(SCREENSHOT, "What is this?"))
    again = post(seeing, "chat", question := user(SCREENSHOT, "Is it dark?"))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 5 * 64
    eventually(lambda: not seeing.status("chat")["engine"]["disk_blocks_pending"])
    with LocalClient(SMOLVLM, **settings) as client:
        local = client.chat.completions.create(**body("base", question)).model_dump()
        assert local["usage"]["prompt_tokens_details"]["cached_tokens"] >= 5 * 64
        assert text(local) == text(again)
        reply = client.chat.completions.create(**body("shapes", user(ECHO, QUESTION)))
        assert text(reply.model_dump()) == "Echo"


def test_a_router_skips_a_blind_model_and_a_remote_one_gets_the_image_as_it_came(seeing, site):
    assert post(seeing, "auto", user(SQL))["model"] == "blind"
    assert text(post(seeing, "auto", message := user(ALPHA, SQL))) == "Seen"
    assert site[1][-1]["messages"] == [message]
    assert text(post(seeing, "auto", user(ALPHA, QUESTION))) == "Alpha"


def test_only_a_listed_host_is_fetched_from(seeing, site):
    assert text(post(seeing, "shapes", linking(f"{site[0]}/?to=/echo.png"))) == "Echo"
    asked = []
    with stand_in(lambda path, _: asked.append(path)) as other:
        for url in other, f"{site[0]}/?to={other}":
            assert "`images.allowed_hosts`" in post(seeing, "shapes", linking(url))["error"]["message"]
    assert not asked


@pytest.mark.parametrize(
    ("model", "images", "message"),
    [
        ("shapes", [ALPHA] * 4, "`images.max_per_request` is 3"),
        ("shapes", [Image.new("1", (2000, 2000))], "2000 x 2000 pixels"),
        ("shapes", [ALPHA[:200]], "damaged"),
        ("shapes", [b"<svg/>"], "not a JPEG"),
        ("blind", [ALPHA], "model 'blind' takes text only"),
    ],
)
def test_a_refusal_names_its_cause(seeing, model, images, message):
    reply = seeing.http.post("/v1/chat/completions", json=body(model, user(*images, QUESTION)))
    assert (reply.status_code, message in reply.text) == (400, True)
