"""Seeded Schemathesis runs against the OpenAPI document of an application or of a running server."""

import json
from collections import Counter, defaultdict

import httpx
import hypothesis
import schemathesis
from fastapi.testclient import TestClient
from hypothesis import strategies

KINDS = {
    "/v1/embeddings": "embedder",
    "/embed": "embedder",
    "/embed_sparse": "embedder",
    "/v2/embed": "embedder",
    "/similarity": "embedder",
    "/classify": "router",
    "/v1/rerank": "reranker",
    "/v2/rerank": "reranker",
    "/rerank": "reranker",
    "/predict": "router",
}
ADMIN_TAGS = {"Admin", "Models", "Versions", "Teams"}
# These name something that must exist, so no generated request is valid.
NEED_AN_ID = ("/v1/batches", "/v1/feedback", "/v1/chat/completions/")
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
CONSTRAINTS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)
SCHEMAS = [
    {"type": "object"},
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    {"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer", "minimum": 3}}},
    {"type": "array", "items": {"enum": [1, "二", None]}, "uniqueItems": True},
    {"type": "string", "minLength": 2, "maxLength": 1},
]
TOKEN_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 200}, "minItems": 1}
# Left to the document alone, nearly every request would be refused at the door, or would run for minutes.
NARROWED = {
    **{name: {"type": "integer", "minimum": 1, "maximum": 8} for name in LENGTHS},
    "n": {"type": "integer", "minimum": 1, "maximum": 3},
    "tokens": TOKEN_IDS,
    "stop_token_ids": TOKEN_IDS,
    "allowed_token_ids": TOKEN_IDS,
    "min_tokens": {"enum": [0, 1]},
    "previous_response_id": {"enum": [None]},
    "function_call": {"enum": [None]},
    "tool_call_id": {"enum": ["1"]},
    "history": {"enum": [[], "", ["earlier"]]},
    "logit_bias": {"enum": [{}, {"5": 100}, {"0": -100, "7": 0.5}]},
    "steering": {"enum": [None, {}]},
}
SCHEMA_FIELDS = ("parameters", "input_schema", "schema", "json", "guided_json")
STREAM_FAILURES = ('data: {"error":', "event: error\n", "event: response.failed\n")


def fuzz(target, headers, models, examples, seed=0):
    """Send `examples` requests to each route that takes a body, and a quarter as many that break its schema.

    `target` is a base URL or an ASGI application. `models` has names by kind: `generator`, and any
    others. Any 5xx, or a failure within a stream, fails an assertion that shows the request. The result
    counts, for each route, the statuses of the requests that were meant to be valid.
    """
    if isinstance(target, str):
        http = httpx.Client(base_url=target, headers=headers, timeout=300, trust_env=False)
    else:
        http = TestClient(target, headers=headers, raise_server_exceptions=False)
    statuses = defaultdict(Counter)
    with http:
        document = http.get("/openapi.json").json()
        for component in document["components"]["schemas"].values():
            _narrow(component)
        api = schemathesis.openapi.from_dict(document)
        for path in (path for path, methods in document["paths"].items() if _is_for_clients(methods)):
            names = models.get(KINDS.get(path), models["generator"])
            for body in _bodies(api[path]["POST"], "POSITIVE", names, examples, seed):
                statuses[path][_send(http, path, _reconciled(path, body))] += 1
            for body in _bodies(api[path]["POST"], "NEGATIVE", names, examples // 4 + 1, seed):
                _send(http, path, body)
    return {path: counts for path, counts in statuses.items() if not path.startswith(NEED_AN_ID)}


def _is_for_clients(methods):
    operation = methods.get("post", {})
    takes_json = "application/json" in operation.get("requestBody", {}).get("content", {})
    return takes_json and not ADMIN_TAGS.intersection(operation["tags"])


def _narrow(component):
    properties = component.get("properties", {})
    component["additionalProperties"] = False
    for name in properties.keys() & NARROWED:
        properties[name] = NARROWED[name]
    for name in properties.keys() & SCHEMA_FIELDS:
        properties[name] = {"anyOf": [{"enum": SCHEMAS}, properties[name]]}
    lengths = [name for name in LENGTHS if name in properties]
    component["required"] = list(dict.fromkeys(component.get("required", []) + lengths[:1]))


def _bodies(operation, mode, names, examples, seed):
    bodies = []
    cases = operation.as_strategy(schemathesis.GenerationMode[mode], headers={})

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases, strategies.sampled_from(names))
    def collect(case, model):
        bodies.append(case.body | {"model": model} if isinstance(case.body, dict) else case.body)

    collect()
    return bodies


def _reconciled(path, body):
    """`body` less most of the quarrels between its fields, which a JSON Schema cannot rule out."""
    body = json.loads(json.dumps(body), parse_float=_whole_if_possible, object_hook=_as_text_if_image)
    dropped = set([name for name in CONSTRAINTS if body.get(name)][1:])
    if body.get("messages"):
        dropped |= {"prompt", "add_special_tokens"}
    elif path == "/tokenize":
        body["prompt"] = body.get("prompt") or ""
        dropped.add("tools")
    if not body.get("logprobs"):
        dropped.add("top_logprobs")
    if not body.get("messages") or body["messages"][-1]["role"] != "assistant":
        dropped.add("continue_final_message")
    if body.get("continue_final_message"):
        dropped.add("add_generation_prompt")
    body = {name: value for name, value in body.items() if name not in dropped}
    if outputs := body.get("structured_outputs"):
        body["structured_outputs"] = dict([outputs.popitem()])
    if path == "/predict":
        body.pop("raw_scores", None)
    if isinstance(body.get("input"), list) and path == "/v1/responses":
        body["input"] = [item for item in body["input"] if item.get("type") != "item_reference"] or "Hi"
    tools = {tool.get("function", tool)["name"]: tool for tool in body.get("tools", [])}
    if tools:
        body["tools"] = list(tools.values())
        body["tool_choice"] = _renamed(body.get("tool_choice"), next(iter(tools)))
    else:
        body.pop("tool_choice", None)
    return body


def _whole_if_possible(number):
    """To JSON Schema 3.0 is an integer; to the server it is not."""
    return int(float(number)) if float(number).is_integer() else float(number)


def _as_text_if_image(part):
    """A random string is no image's URL, and these models cannot see."""
    return {"type": "text", "text": "An image"} if part.get("type") == "image_url" else part


def _renamed(choice, name):
    if isinstance(choice, dict):
        return {key: name if key == "name" else _renamed(value, name) for key, value in choice.items()}
    return [_renamed(item, name) for item in choice] if isinstance(choice, list) else choice


def _send(http, path, body):
    content = body if isinstance(body, bytes) else json.dumps(body, default=repr)
    response = http.post(path, content=content, headers={"Content-Type": "application/json"})
    broke_off = any(mark in response.text for mark in STREAM_FAILURES)
    assert response.status_code < 500 and not broke_off, f"POST {path} {content}\n{response.text[-2000:]}"
    return response.status_code
