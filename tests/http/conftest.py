"""The HTTP application over a backend that records what it is asked. tests/e2e has the real ones."""

from functools import cache
from unittest.mock import AsyncMock

import anthropic
import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient

from app.config import parse_config
from app.gateway.gateway import Gateway
from app.http.application import create_app
from app.messages import (
    AdapterFiles,
    Classification,
    Delta,
    Embeddings,
    ModelInfo,
    Scores,
    SparseEmbeddings,
    Started,
    Target,
)
from app.registry.catalog import AdapterEntry, Catalog
from app.registry.responses import ResponseStore
from app.registry.state import ModelState
from app.registry.view import RegistryView
from app.sources.adapter_files import adapter_fingerprint

READY = ModelState("ready", 1, 4, 4, ModelInfo("abc", "cpu", "float32", "test", 64))
SQL = Target("sql", adapter_fingerprint("abc", "d"), AdapterFiles("chat", "org/sql", None, "d"))
ROUTER = {"kind": "router", "source": "org/router"}
MODELS = {
    "chat": {"kind": "generator", "source": "org/base", "adapters": {"sql": "org/sql"}},
    "embed": {"kind": "embedder", "source": "org/embedder"},
    "auto": ROUTER | {"routes": {"数据": "sql"}, "default": "chat", "min_confidence": 0.6},
    "outer": ROUTER | {"default": "auto"},
    "judge": ROUTER,
    "rank": {"kind": "reranker", "source": "org/reranker"},
}


class ScriptedBackend:
    def __init__(self):
        self.requests = []
        self.events = [Started("abc", 5, 2), Delta("Hel", [1]), Delta("", [2]), Delta("lo", [3, 4], "stop")]
        self.probs, self.min_confidence = [0.9, 0.1], None
        self.failures = {}  # by model

    async def generate(self, request, on_release):
        self.requests.append(request)
        if error := self.failures.get(request.target.model):
            raise error
        for event in self.events:
            if isinstance(event, Exception):
                raise event
            yield event

    async def call(self, request, on_start):
        on_start()
        return getattr(self, type(request).__name__.removesuffix("Request").lower())(request)

    def tokenize(self, request):
        self.requests.append((request.target, request.prompt))
        return [1, 2, 3]

    def detokenize(self, request):
        return "Hello"

    def tokenizerinfo(self, request):
        return {"eos_token": "</s>", "chat_template": None}

    def embed(self, request):
        self.requests.append(request)
        return Embeddings("def", np.tile(np.float32([0.6, 0.8]), (len(request.inputs), 1)), 7, 0)

    def rerank(self, request):
        self.requests.append(request)
        scores = np.float32([len(document) for document in request.documents])
        return Scores("def", scores, scores, 7, 0)

    def classifypairs(self, request):
        self.requests.append(request)
        logits = np.float32([[len(second)] for _, second in request.pairs])
        return Classification("def", ("LABEL_0",), 1 / (1 + np.exp(-logits)), 7, 0, logits)

    def sparseembed(self, request):
        self.requests.append(request)
        count = len(request.inputs)
        return SparseEmbeddings("def", [np.int32([4, 9])] * count, [np.float32([0.5, 2])] * count, 7, 0)

    def loadadapter(self, request):
        pass

    def classify(self, request):
        self.requests.append(request)
        if error := self.failures.get(request.target.model):
            raise error
        probs = [self.probs[::-1] if text == "other" else self.probs for text in request.texts]
        return Classification("abc", ("数据", "other"), np.float32(probs), min_confidence=self.min_confidence)


def make_gateway(backend, **args):
    config = parse_config({"models": MODELS, **args})
    catalog = Catalog("1", {"sql": AdapterEntry("chat", "org/sql", "config", digest="d")})
    view = RegistryView(config, dict.fromkeys(MODELS, READY), catalog)
    registry = AsyncMock(storage=AsyncMock(responses=ResponseStore(config.response_store)))
    return Gateway(view, dict.fromkeys(MODELS, backend), registry)


@cache
def application(api_key, **args):
    """Building one takes longer than most tests do, so they share it and bring their own gateway."""
    return create_app(make_gateway(None, **args), api_key)


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def connect(backend):
    def connect(api_key=None, **args):
        app = application(api_key, **args)
        app.state.gateway = make_gateway(backend, **args)
        return TestClient(app, raise_server_exceptions=False)

    return connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def openai_sdk(client):
    """It holds every reply and event to the SDK's own types."""
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{client.base_url}/v1", http_client=client, **options)


@pytest.fixture
def anthropic_sdk(connect):
    client = connect("secret")
    options = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=client.base_url, http_client=client, **options)


@pytest.fixture
def chat(client):
    def chat(headers=None, **body):
        body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]} | body
        return client.post("/v1/chat/completions", json=body, headers=headers)

    return chat
