"""What a real server replies when it starts from a release's `state_dir` and trained router."""

import json
import shutil
import sqlite3
import subprocess
import time
import uuid
from contextlib import closing, contextmanager

from tests.compat import cases
from tests.compat.in_process import SETTINGS
from tests.compat.recordings import WORKSPACE, capture, fields, read, values, write
from tests.servers import BIN, eventually, serve_file, start_server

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
# The release is sent these, before it is given versions, keys and batches.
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
# The replies to these requests must keep their values. Those to any other must only keep their fields.
STORED = {
    "adapters": ("GET /v1/adapters", None),
    "routers": ("GET /v1/routers", None),
    "aliases": ("GET /v1/aliases", None),
    "keys": ("GET /v1/keys", None),
    "usage": ("GET /v1/usage?key=team&model=auto", None),
    "decisions": ("GET /v1/decisions?labelled=true", None),
    "exported decisions": ("GET /v1/decisions/export", None),
    "models": ("GET /v1/models", None),
    "ready": ("GET /ready", None),
    "classify": ("POST /classify", {"model": "auto", "input": DOCUMENTS, "truncate": True}),
    "classify in context": (
        "POST /classify",
        {"model": "auto", "input": "ace", "history": ["zoo"], "features": [0.5]},
    ),
}
RESTORED = {
    "status": ("GET /status", None),
    "health": ("GET /health", None),
    **cases.texts_of("base", "one", "three", "found", "prod", "stable", "sql", "sql@1", "sql@3"),
    **cases.with_streams({"routed": routed("a bad cab", 0), "other route": routed("wry zoo", 1, **GREEDY)}),
    "unloaded adapter": cases.chat("hidden"),
    "removed alias": cases.chat("retired"),
    "unloaded model": ("POST /v1/rerank", {"model": "rank", "query": "cab", "documents": ["zoo"]}),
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
    "roll back": ("POST /v1/adapters/sql/rollback", None),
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
    strangers = [{"text": f"{letter * 3} {letter * 4}", "label": None} for letter in "fghijklmnpqsv"]
    (workspace / "rows.jsonl").write_text("\n".join(map(json.dumps, rows + strangers)))
    command = [BIN / "roundhouse", "train-router", "rows.jsonl", "--source", "bert", "--out", out / "router"]
    subprocess.run(command, cwd=workspace, check=True)
    (out / "router/report.svg").unlink()  # it is large, and nothing reads it


def save_state(workspace, out):
    """Have a server store one of everything, and keep its `state_dir`."""
    state = workspace / "first_state"
    with serve(workspace, out, state) as server:

        def call(method, path, key=ADMIN_KEY, **options):
            headers = {"Authorization": f"Bearer {key}"}
            return server.http.request(method, path, headers=headers, **options).raise_for_status().json()

        def push(path, folder, **query):
            files = [each for each in folder.rglob("*") if each.is_file()]
            parts = [("files", (str(each.relative_to(folder)), each.read_bytes())) for each in files]
            call("PUT", path, files=parts, params=query)

        for request in SAVED_CHANGES:
            assert (reply := send(server, workspace, *request))["status"] == 200, reply
        push("/v1/adapters/sql", workspace / "adapters/one")
        push("/v1/adapters/sql", workspace / "adapters/three", system_prompt="Be brief.")
        push("/v1/adapters/sql", workspace / "adapters/one", max_concurrent_requests=2, promote=False)
        push("/v1/routers/auto", out / "router")
        team = {"models": ["sql@1", "auto"], "requests_per_minute": 600, "tokens_per_minute": 100_000}
        keys = {
            name: call("POST", "/v1/keys", json=team | {"name": name})["key"] for name in ("team", "gone")
        }
        call("DELETE", "/v1/keys/gone")
        decision = call("POST", "/classify", keys["team"], json={"model": "auto", "input": "a bad cab"})
        call(
            "POST", "/v1/feedback", json={"decision_id": decision["data"][0]["decision_id"], "label": "high"}
        )
        lines = [{"custom_id": name, "body": cases.chat(name)[1]} for name in ("sql@1", "nobody")]
        content = "\n".join(map(json.dumps, lines))
        file = call("POST", "/v1/files", keys["team"], files={"file": ("questions.jsonl", content)})
        request = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
        batch = call("POST", "/v1/batches", keys["team"], json=request)
        eventually(lambda: call("GET", f"/v1/batches/{batch['id']}")["status"] == "completed")
        stored = [each["id"] for each in call("GET", "/v1/files")["data"]]
    write(out, "names", {"keys": keys, "files": stored, "batch": batch["id"]})
    _add_unfinished_batch(state, batch["id"])
    shutil.copytree(state, out / "state", ignore=shutil.ignore_patterns("uploads"))
    _replace_in_catalog(out / "state", str(workspace), WORKSPACE)


def _add_unfinished_batch(state, like):
    """Add a batch whose lines are all pending. A running server would finish it too soon."""
    from app.config import parse_config
    from app.registry.storage import Storage

    config = parse_config({"models": {"base": {"kind": "generator", "source": "./llama"}}})
    batches = Storage(config, state).batches
    batch = batches.get(None, like)
    kept = batch.model_dump(include={"owner", "input_file_id", "endpoint", "created_at"})
    window = {"completion_window": "9999d", "expires_at": int(time.time()) + 9999 * 86400}
    batches.create(type(batch)(id="batch_unfinished", caller=batch.caller, **kept, **window))
    batches.advance()


def copy_state(workspace, release, state):
    """Make `state` a copy of the release's `state_dir`."""
    if (release / "state").is_dir():
        shutil.copytree(release / "state", state)
        _replace_in_catalog(state, WORKSPACE, str(workspace))
    else:
        state.mkdir()
        saved = (release / "registry.json").read_text()
        (state / "registry.json").write_text(saved.replace(WORKSPACE, str(workspace)))
    return state


def _replace_in_catalog(state, old, new):
    with closing(sqlite3.connect(state / "state.db", isolation_level=None)) as connection:
        connection.execute("UPDATE catalog SET state = replace(state, ?, ?)", (old, new))
        connection.execute("VACUUM")


def restore(workspace, release):
    """The replies of a server that starts from the release's files, before and after further changes."""
    with serve(workspace, release, copy_state(workspace, release, workspace / release.name)) as server:
        eventually(lambda: status(server, workspace)["base"]["engine"])
        eventually(lambda: status(server, workspace)["rank"]["state"] == "unloaded")
        requests = STORED | _by_id(server, workspace, release) | RESTORED | LATER_CHANGES
        replies = {name: send(server, workspace, *request) for name, request in requests.items()}
        replies["load a model"] = send(server, workspace, "POST /v1/load_model", {"model": "rank"})
        replies["rerank"] = send(server, workspace, "POST /v1/rerank", RERANK)
    return replies


def comparable(replies):
    """What is recorded of the replies."""
    whole = (*STORED, "change a router")
    return {
        name: (values if name in whole or name.startswith("stored") else fields)(reply)
        for name, reply in replies.items()
    }


def _by_id(server, workspace, release):
    """The requests for the release's files and batches, and with its keys."""
    if not (release / "names.json").is_file():
        return {}
    names, unfinished = read(release, "names"), ("GET /v1/batches/batch_unfinished", None)
    eventually(lambda: send(server, workspace, *unfinished)["body"]["status"] == "completed")
    team, gone = ({"Authorization": f"Bearer {names['keys'][name]}"} for name in ("team", "gone"))
    paths = [f"/v1/files/{file}{end}" for file in names["files"] for end in ("", "/content")]
    paths.append(f"/v1/batches/{names['batch']}")
    return {f"stored {path}": (f"GET {path}", None, team) for path in paths} | {
        "unfinished batch": unfinished,
        "a key's model": (*cases.chat("sql@1"), team),
        "another model": (*cases.chat("base"), team),
        "a revoked key": (*cases.chat("sql@1"), gone),
    }


def status(server, workspace):
    return send(server, workspace, "GET /status")["body"]["models"]


@contextmanager
def serve(workspace, release, state):
    router = shutil.copytree(release / "router", workspace / "router", dirs_exist_ok=True)
    encoder = {"device": "cpu", "threads": 1, "arithmetic": "exact"}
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
            "decision_log": True,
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
