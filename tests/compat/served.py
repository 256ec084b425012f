"""What a real server replies when it starts from a release's `registry.json` and trained router."""

import json
import shutil
import uuid
from contextlib import contextmanager

from tests.compat import cases, interface
from tests.compat.in_process import SETTINGS
from tests.compat.recordings import WORKSPACE, capture
from tests.servers import eventually, serve_file, start_server

ADMIN_KEY = "admin"
WORDS = {"low": ("abc", "bad", "cab", "dab", "ace"), "high": ("xyz", "zoo", "yow", "wry", "tux")}
DOCUMENTS = ["a bad cab", "zoo", "very long " * 40]


def load(name, folder, **fields):
    body = {"lora_name": name, "lora_path": f"{WORKSPACE}/adapters/{folder}"}
    return "POST /v1/load_lora_adapter", body | fields


def routed(text, feature, model="auto", **fields):
    messages = [{"role": "user", "content": text}]
    return cases.CHAT, {"model": model, "messages": messages, "router_features": [feature]} | fields


GREEDY = {"max_tokens": 6, "temperature": 0}
# The release is sent these, which fill every section of its `registry.json`.
SAVED_CHANGES = [
    load("three", "three", system_prompt="Be brief.", max_concurrent_requests=2),
    ("POST /v1/unload_lora_adapter", {"lora_name": "hidden"}),
    ("PUT /v1/aliases/prod", {"targets": {"three": 3, "one": 0}}),
    ("DELETE /v1/aliases/retired", None),
    (
        "PATCH /v1/routers/auto",
        {
            "routes": {"low": {"model": "three", "params": GREEDY, "fallbacks": ["base"]}, "high": "found"},
            "min_confidence": 0.25,
        },
    ),
    ("POST /v1/load_model", {"model": "embed"}),
    ("POST /v1/unload_model", {"model": "rank"}),
]
RESTORED = {
    "status": ("GET /status", None),
    "models": ("GET /v1/models", None),
    "health": ("GET /health", None),
    "ready": ("GET /ready", None),
    **cases.texts_of("base", "one", "three", "found", "prod", "stable"),
    **cases.with_streams({"routed": routed("a bad cab", 0), "other route": routed("wry zoo", 1, **GREEDY)}),
    "unloaded adapter": cases.chat("hidden"),
    "removed alias": cases.chat("retired"),
    "unloaded model": ("POST /v1/rerank", {"model": "rank", "query": "cab", "documents": ["zoo"]}),
    "classify": ("POST /classify", {"model": "auto", "input": DOCUMENTS, "truncate": True}),
    "classify in context": (
        "POST /classify",
        {"model": "auto", "input": "ace", "history": ["zoo"], "features": [0.5]},
    ),
    "too many features": ("POST /classify", {"model": "auto", "input": "ace", "features": [1, 2]}),
    "embeddings": ("POST /v1/embeddings", {"model": "embed", "input": DOCUMENTS[:2]}),
    "fewer dimensions": ("POST /v1/embeddings", {"model": "embed", "input": "cab", "dimensions": 4}),
    "too long to embed": ("POST /v1/embeddings", {"model": "embed", "input": DOCUMENTS}),
    "embed": ("POST /embed", {"texts": DOCUMENTS, "normalize": False}),
    "similarity": ("POST /similarity", {"query": "cab", "documents": DOCUMENTS}),
}
LATER_CHANGES = {
    "no admin key": (*load("four", "two"), {"Authorization": "Bearer other"}),
    "name in use": load("three", "two"),
    "load an adapter": load("four", "two"),
    "replace an adapter": load("three", "one", load_inplace=True),
    "replaced adapter": cases.chat("prod"),
    "unload a target": ("POST /v1/unload_lora_adapter", {"lora_name": "three"}),
    "unload an adapter": ("POST /v1/unload_lora_adapter", {"lora_name": "four"}),
    "set an alias": ("PUT /v1/aliases/next", {"targets": {"one": 1}}),
    "remove an alias": ("DELETE /v1/aliases/prod", None),
    "change a router": ("PATCH /v1/routers/auto", {"default": "one"}),
    "reset a router": ("DELETE /v1/routers/auto", None),
    "configured route": routed("a bad cab", 0, **GREEDY),
}
RERANK = {"model": "rank", "query": "cab", "documents": DOCUMENTS, "truncate": True, "return_documents": True}


def train_router(workspace, out):
    """Train with history and a feature, so that the head has every part that a head can have."""
    rows = [
        {"text": f"{first} {second}", "label": label, "history": [second], "features": [index + place / 50]}
        for index, (label, words) in enumerate(WORDS.items())
        for place, first in enumerate(words)
        for second in words
    ]
    (workspace / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    interface.run(workspace, "train-router", "rows.jsonl", "--source", "bert", "--out", out / "router")
    (out / "router/report.svg").unlink()  # it is large, and nothing reads it


def save_registry(workspace, out):
    with serve(workspace, out, workspace / "first_state") as server:
        for request in SAVED_CHANGES:
            reply = send(server, workspace, *request)
            assert reply["status"] == 200, reply
    saved = (workspace / "first_state/registry.json").read_text()
    (out / "registry.json").write_text(saved.replace(str(workspace), WORKSPACE))


def restore(workspace, release):
    """The replies of a server that starts from the release's files, before and after further changes."""
    state = workspace / f"state-{release.name}"
    state.mkdir()
    saved = (release / "registry.json").read_text()
    (state / "registry.json").write_text(saved.replace(WORKSPACE, str(workspace)))
    with serve(workspace, release, state) as server:
        eventually(lambda: server.status("base")["engine"] and server.status("rank")["state"] == "unloaded")
        requests = RESTORED | LATER_CHANGES
        replies = {name: send(server, workspace, *request) for name, request in requests.items()}
        replies["load a model"] = send(server, workspace, "POST /v1/load_model", {"model": "rank"})
        assert replies["load a model"]["body"].pop("state") in ("loading", "ready")  # which is a race
        replies["rerank"] = send(server, workspace, "POST /v1/rerank", RERANK)
    return replies


@contextmanager
def serve(workspace, release, state):
    router = shutil.copytree(release / "router", workspace / "router", dirs_exist_ok=True)
    encoder = {"device": "cpu", "threads": 1}
    models = {
        "base": {
            "kind": "generator",
            "source": str(workspace / "llama"),
            "adapters": {"one": str(workspace / "adapters/one")},
            "adapter_dir": str(workspace / "watched"),
            "adapter_roots": [str(workspace / "adapters")],
            **SETTINGS,
        },
        "embed": {"kind": "embedder", "source": str(workspace / "bert"), **encoder},
        "rank": {"kind": "reranker", "source": str(workspace / "cross_encoder"), **encoder},
        "auto": {
            "kind": "router",
            "source": str(router),
            "routes": {"low": "one"},
            "default": "base",
            "buckets": [16, 64],
            **encoder,
        },
    }
    aliases = {"stable": {"one": 1}, "retired": {"base": 1}}
    document = serve_file(models, aliases=aliases, state_dir=str(state))
    with start_server(document, ROUNDHOUSE_ADMIN_KEY=ADMIN_KEY) as server:
        yield server


def send(server, workspace, route, body=None, headers=None):
    if body and "messages" in body:
        body = body | {"cache_salt": uuid.uuid4().hex}  # how many tokens are reused depends on the CPU
    body = json.loads(json.dumps(body).replace(WORKSPACE, str(workspace)))
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"} | (headers or {})
    return capture(server.http.request(*route.split(), json=body, headers=headers), workspace)
