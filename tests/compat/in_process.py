"""What a `LocalClient` replies, and the caches that it writes. None of this starts Ray."""

import httpx2
import openai

from app.client import LocalClient
from tests.compat import cases
from tests.compat.recordings import capture, fields

# Which fields a reply has can depend on its text, and exact arithmetic gives the same text on every CPU.
SETTINGS = {"device": "cpu", "threads": 1, "kv_cache_gb": 0.05, "context_length": 1024, "arithmetic": "exact"}
PROTOCOLS = {
    "chat": cases.CHAT_COMPLETIONS,
    "completions": cases.TEXT_COMPLETIONS,
    "responses": cases.RESPONSES_API,
    "messages": cases.ANTHROPIC_MESSAGES,
    "errors": cases.ERRORS,
    "routes": cases.OTHER_ROUTES,
}
# A block has 16 or 32 tokens, by the kernels and the CPU. With either, the first 64 of these are reused.
CACHED_PROMPT, CACHED_TOKENS = list(range(40, 106)), 64


def open_client(workspace, source="llama", **settings):
    two = {"source": workspace / "adapters/two", "system_prompt": "Be kind."}
    adapters = {"one": workspace / "adapters/one", "two": two}
    return LocalClient(workspace / source, adapters, **SETTINGS | settings).warm_up(wait=True)


def send(client, workspace, route, body=None, headers=None):
    method, path = route.split()
    arguments = {"cast_to": httpx2.Response, "options": {"headers": headers or {}}}
    arguments |= {} if body is None else {"body": body}
    try:
        reply = getattr(client.openai, method.lower())(str(client.openai.base_url.join(path)), **arguments)
    except openai.APIStatusError as error:
        reply = error.response
    return capture(reply, workspace)


def send_all(client, workspace, requests, prefix):
    """Each request gets a salt of its own, as how many tokens are reused depends on the CPU."""
    replies = {}
    for name, (route, body, *headers) in requests.items():
        key = f"{prefix}: {name}"
        salt = {"cache_salt": key} if body and "temperature" in body else {}
        replies[key] = send(client, workspace, route, body and body | salt, *headers)
    return replies


def protocols(workspace):
    """The fields of every route that needs only a generator."""
    replies = {}
    with open_client(workspace) as client:
        for prefix, requests in PROTOCOLS.items():
            replies |= send_all(client, workspace, requests, prefix)
        replies["load_adapter"] = client.load_adapter("three", workspace / "adapters/three")
        replies |= send_all(client, workspace, cases.texts_of("three"), "loaded")
        client.unload_adapter("three")
        replies |= send_all(client, workspace, {"three": cases.chat("three")}, "unloaded")
        replies["metrics"] = send(client, workspace, "GET /metrics")
        replies["describe"] = client.describe()
    return fields(replies)


def use_disk_cache(workspace, folder, **settings):
    """Send prompts to a fresh generator that keeps its KV in `folder`, and return the replies' bodies."""
    tenants = [{}, {"model": "one"}, {"cache_salt": "a tenant"}]
    requests = [cases.text(prompt=CACHED_PROMPT, max_tokens=8, logprobs=0, **each) for each in tenants]
    with open_client(workspace, disk_cache={"path": folder}, **settings) as client:
        return [send(client, workspace, *request)["body"] for request in requests]


def use_experts(workspace):
    """Send a prompt to a generator that counts its experts' uses."""
    with LocalClient(workspace / "mixtral", expert_cache_gb=0.01, **SETTINGS) as client:
        assert send(client, workspace, *cases.text())["status"] == 200
