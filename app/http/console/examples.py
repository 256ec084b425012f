"""The example request of each operation in `/docs`. `openapi` adds them to the document."""

from dataclasses import dataclass, field, replace
from typing import Any

from app.admin.examples import Slot

NEW_ID = "NEW_ID"  # `/docs` replaces it with the `id` that the example's `setup` returned
_NAME = "docs-example"  # of whatever the examples create


@dataclass(frozen=True)
class Example:
    """A request that succeeds as it is. Any value in it may be a `Slot`."""

    body: dict[str, Any] | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # of the path and the query
    setup: str | None = None  # the operation whose example creates what this one needs
    file: dict[str, Any] | None = None  # the one line of a JSON Lines file, which is sent if none is chosen
    needs: Slot | None = None  # without being part of the request
    note: str = ""


_QUESTION = "What is a roundhouse?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_TEXTS = ["A roundhouse is a shed for locomotives.", "Our office is closed on public holidays."]
_RERANK = Example({"model": Slot.RERANKER, "query": _QUESTION, "documents": _TEXTS})
_RESPONSE = Example(parameters={"response_id": NEW_ID}, setup="POST /v1/responses")
_CHAT = {"model": Slot.CHAT_MODEL, "messages": _MESSAGES, "max_tokens": 32}
_COMPLETION = Example(parameters={"completion_id": NEW_ID}, setup="POST /v1/chat/completions")
_FILE = Example(parameters={"file_id": NEW_ID}, setup="POST /v1/files")
_BATCH = Example(parameters={"batch_id": NEW_ID}, setup="POST /v1/batches")
_SAME_VERSION = "The example names the version that is current now, so it changes nothing."
_ADAPTER_VERSION = Example(
    {"version": Slot.ADAPTER_VERSION}, {"name": Slot.PUSHED_ADAPTER}, note=_SAME_VERSION
)
_ROUTER_VERSION = Example({"version": Slot.ROUTER_VERSION}, {"name": Slot.PUSHED_ROUTER}, note=_SAME_VERSION)

# An operation without a body or a required parameter needs no entry. A test checks that all others have one.
EXAMPLES = {
    "POST /v1/chat/completions": Example(
        _CHAT | {"store": True}, note="The example is stored, for the examples under Capture."
    ),
    "DELETE /v1/chat/completions": Example(parameters={"model": f"{_NAME}-alias"}),
    "GET /v1/chat/completions/export": Example(parameters={"model": Slot.CHAT_MODEL}),
    "GET /v1/chat/completions/{completion_id}": _COMPLETION,
    "POST /v1/chat/completions/{completion_id}": replace(_COMPLETION, body={"metadata": {"topic": "rail"}}),
    "DELETE /v1/chat/completions/{completion_id}": _COMPLETION,
    "GET /v1/chat/completions/{completion_id}/messages": _COMPLETION,
    "POST /v1/chat/completions/{completion_id}/feedback": replace(_COMPLETION, body={"rating": "bad"}),
    "POST /v1/completions": Example(
        {"model": Slot.CHAT_MODEL, "prompt": "A roundhouse is", "max_tokens": 32}
    ),
    "POST /v1/responses": Example({"model": Slot.CHAT_MODEL, "input": _QUESTION, "max_output_tokens": 32}),
    "GET /v1/responses/{response_id}": _RESPONSE,
    "DELETE /v1/responses/{response_id}": _RESPONSE,
    "POST /v1/embeddings": Example({"model": Slot.EMBEDDER, "input": _TEXTS}),
    "GET /v1/models/{name}": Example(parameters={"name": Slot.ANY_MODEL}),
    "POST /v1/messages": Example(_CHAT),
    "POST /v1/messages/count_tokens": Example({"model": Slot.GENERATOR, "messages": _MESSAGES}),
    "POST /tokenize": Example({"model": Slot.GENERATOR, "prompt": _QUESTION}),
    "GET /tokenizer_info": Example(parameters={"model": Slot.GENERATOR}),
    "POST /detokenize": Example({"model": Slot.GENERATOR, "tokens": [40, 41, 42]}),
    "POST /embed": Example({"model": Slot.EMBEDDER, "texts": _TEXTS}),
    "POST /embed_sparse": Example({"model": Slot.SPARSE_EMBEDDER, "inputs": _TEXTS}),
    "POST /similarity": Example({"model": Slot.EMBEDDER, "query": _QUESTION, "documents": _TEXTS}),
    "POST /v2/embed": Example({"model": Slot.EMBEDDER, "texts": _TEXTS, "input_type": "search_document"}),
    "POST /v1/rerank": _RERANK,
    "POST /v2/rerank": _RERANK,
    "POST /rerank": Example({"model": Slot.RERANKER, "query": _QUESTION, "texts": _TEXTS}),
    "POST /predict": Example({"model": Slot.ROUTER, "inputs": _QUESTION}),
    "GET /info": Example(parameters={"model": Slot.ANY_ENCODER}),
    "POST /classify": Example({"model": Slot.ROUTER, "input": _QUESTION, "features": Slot.ROUTER_FEATURES}),
    "POST /v1/feedback": Example(
        {"decision_id": NEW_ID, "label": "out_of_scope"}, setup="POST /classify", needs=Slot.LOGGING_ROUTER
    ),
    "GET /v1/decisions/export": Example(parameters={"router": Slot.LOGGING_ROUTER}),
    "DELETE /v1/decisions": Example(
        parameters={"router": Slot.LOGGING_ROUTER},
        note="**The example deletes a real log, with its labels.**",
    ),
    "POST /v1/files": Example(
        file={"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": _CHAT},
        note="If you choose no file, this page sends one that holds a single chat request.",
    ),
    "GET /v1/files/{file_id}": _FILE,
    "GET /v1/files/{file_id}/content": _FILE,
    "DELETE /v1/files/{file_id}": _FILE,
    "POST /v1/batches": Example(
        {"input_file_id": NEW_ID, "endpoint": "/v1/chat/completions"}, setup="POST /v1/files"
    ),
    "GET /v1/batches/{batch_id}": _BATCH,
    "POST /v1/batches/{batch_id}/cancel": _BATCH,
    "POST /v1/keys": Example(
        {"name": f"{_NAME}-key", "models": [Slot.ANY_MODEL], "requests_per_minute": 60},
        note="**The example creates a real key, which closes an open server.** That of "
        "`DELETE /v1/keys/{name}` removes it again.",
    ),
    "DELETE /v1/keys/{name}": Example(None, {"name": f"{_NAME}-key", "purge": True}, setup="POST /v1/keys"),
    "PUT /v1/adapters/{name}": Example(
        parameters={"name": f"{_NAME}-upload", "base_model": Slot.BASE_MODEL},
        note="Add your adapter's files, or an archive of them, before you press Execute.",
    ),
    "PUT /v1/routers/{name}": Example(
        parameters={"name": Slot.ROUTER, "promote": False},
        note="Add an archive of your router's folder before you press Execute.",
    ),
    "POST /v1/adapters/{name}/rollback": _ADAPTER_VERSION,
    "POST /v1/adapters/{name}/promote": _ADAPTER_VERSION,
    "POST /v1/adapters/{name}/prune": Example({"keep": 1000}, {"name": Slot.ADAPTER}),
    "POST /v1/routers/{name}/rollback": _ROUTER_VERSION,
    "POST /v1/routers/{name}/promote": _ROUTER_VERSION,
    "POST /v1/routers/{name}/prune": Example({"keep": 1000}, {"name": Slot.ROUTER}),
    "DELETE /v1/adapters/{name}": Example(
        None, {"name": f"{_NAME}-adapter"}, setup="POST /v1/load_lora_adapter"
    ),
    "POST /v1/load_lora_adapter": Example(
        {
            "lora_name": f"{_NAME}-adapter",
            "lora_path": Slot.ADAPTER_SOURCE,
            "base_model": Slot.ADAPTER_BASE,
            "load_inplace": True,
        },
        note="The example serves one of this server's adapters under a second name.",
    ),
    "POST /v1/unload_lora_adapter": Example(
        {"lora_name": f"{_NAME}-adapter"}, setup="POST /v1/load_lora_adapter"
    ),
    "PUT /v1/aliases/{name}": Example({"targets": {Slot.CHAT_MODEL: 1}}, {"name": f"{_NAME}-alias"}),
    "DELETE /v1/aliases/{name}": Example(None, {"name": f"{_NAME}-alias"}, setup="PUT /v1/aliases/{name}"),
    "PATCH /v1/routers/{name}": Example(
        {"min_confidence": Slot.ROUTER_THRESHOLD},
        {"name": Slot.ROUTER},
        note="The example sets the threshold that the router has now.",
    ),
    "DELETE /v1/routers/{name}": Example(
        parameters={"name": Slot.ROUTER}, note="**The example resets a real router.**"
    ),
    "PUT /v1/generators/{name}/power": Example(
        {"power_percent": 90}, {"name": Slot.GENERATOR}, note="**The example limits a real generator.**"
    ),
    "DELETE /v1/generators/{name}/power": Example(
        parameters={"name": Slot.GENERATOR}, note="**The example resets a real generator's limit.**"
    ),
    "POST /pause": Example(
        parameters={"model": Slot.GENERATOR, "mode": "keep", "clear_cache": False, "timeout_s": 1},
        note="**The example pauses a real generator** for a second.",
    ),
    "PUT /v1/models/{name}": Example(
        {"kind": "remote", "base_url": "http://localhost:8001/v1", "model": "example"},
        {"name": f"{_NAME}-model"},
    ),
    "DELETE /v1/models/{name}": Example(None, {"name": f"{_NAME}-model"}, setup="PUT /v1/models/{name}"),
    "POST /v1/load_model": Example({"model": Slot.LAST_MODEL}),
    "POST /v1/unload_model": Example(
        {"model": Slot.LAST_MODEL},
        note="**The example unloads a real model.** That of `/v1/load_model` loads it again.",
    ),
}
