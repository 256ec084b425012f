"""What a `LocalClient` replies, and the disk cache that it writes. None of this starts Ray."""

import shutil

import httpx2
import openai

from app.client import LocalClient
from tests.compat import cases
from tests.compat.recordings import capture, stable

SMOLLM = {
    "source": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}
SETTINGS = {"device": "cpu", "threads": 1, "kv_cache_gb": 0.05, "context_length": 1024}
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
    """Every route that needs only a generator."""
    replies = {}
    with open_client(workspace) as client:
        for prefix, requests in PROTOCOLS.items():
            replies |= send_all(client, workspace, requests, prefix)
        replies["load_adapter"] = client.load_adapter("three", workspace / "adapters/three")
        replies |= send_all(client, workspace, cases.texts_of("three"), "loaded")
        client.unload_adapter("three")
        replies |= send_all(client, workspace, {"three": cases.chat("three")}, "unloaded")
        replies["metrics"] = send(client, workspace, "GET /metrics")
        replies["describe"] = stable(client.describe() | {"source": None})
    return replies


def generators(workspace):
    """Fingerprints and texts for each way to run a generator, with an adapter and without."""
    variants = {
        "native": {},
        "int8": {"quantization": "int8"},
        "torch kernels": {"runtime": "torch"},
        "transformers fallback": {"source": "granite"},  # in 86c3b40; it has been native since
        "speculation": {"speculation": {"draft_model": workspace / "llama"}},
        "pipeline": {"pipeline_stages": 2},
    }
    replies = {}
    for variant, settings in variants.items():
        with open_client(workspace, **settings) as client:
            replies |= send_all(client, workspace, cases.texts_of("base", "one"), variant)
    with LocalClient(**SMOLLM, **SETTINGS).warm_up(wait=True) as client:
        replies |= send_all(client, workspace, cases.texts_of("base"), "SmolLM2")
    return replies


def use_disk_cache(workspace, folder):
    """Send prompts to fresh generators that keep their KV in `folder`."""
    tenants = {"base": {}, "adapter": {"model": "one"}, "salted": {"cache_salt": "a tenant"}}
    replies = {}
    for runtime in ("auto", "torch"):
        with open_client(workspace, runtime=runtime, disk_cache={"path": folder}) as client:
            for name, fields in tenants.items():
                request = cases.text(prompt=CACHED_PROMPT, max_tokens=8, logprobs=0, **fields)
                replies[f"{runtime}: {name}"] = send(client, workspace, *request)
    return replies


def restore_disk_cache(workspace, release):
    """The replies from a copy of the release's disk cache."""
    copy = shutil.copytree(release / "disk_cache", workspace / f"disk_cache-{release.name}")
    return use_disk_cache(workspace, copy)
