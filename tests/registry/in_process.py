"""The real registry's stores and the HTTP application in one process, over a scripted backend."""

import asyncio
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
from fastapi.testclient import TestClient
from safetensors.numpy import save

from app.config import parse_config
from app.errors import LoadError
from app.gateway.gateway import Gateway
from app.http.application import create_app
from app.http.batches.runner import BatchRunner
from app.messages import ModelInfo
from app.registry.catalog import Catalog
from app.registry.local import LocalRegistry
from app.registry.view import RegistryView
from tests.http.conftest import READY, ScriptedBackend

ADMIN = {"Authorization": "Bearer admin"}
MODELS = {
    "chat": {"kind": "generator", "source": "org/base"},
    "embed": {"kind": "embedder", "source": "org/embedder"},
    "auto": {"kind": "router", "source": "org/router", "routes": {"other": "chat"}, "default": "chat"}
    | {"decision_log": {"max_rows": 3}},
}


def adapter_files(value):
    weights = save({"w": np.full(64, value, np.float32)})
    return {"adapter_config.json": b"{}", "adapter_model.safetensors": weights}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def json_lines(content):
    return [json.loads(line) for line in content.splitlines()]


class TrialBackend(ScriptedBackend):
    labels, refuses = ("数据", "other"), False

    def loadadapter(self, request):
        if self.refuses:
            raise LoadError(f"{request.target.adapter.source}/adapter_model.safetensors does not fit.")
        return ""

    def trialload(self, request):
        return ModelInfo("pushed", "cpu", "float32", "test", 64, labels=self.labels)


class Registry(LocalRegistry):
    """A `RegistryClient` for one gateway."""

    def __init__(self, config, state_dir, backend):
        super().__init__(config, state_dir)
        state = replace(READY, info=replace(READY.info, labels=TrialBackend.labels))
        view = RegistryView(config, dict.fromkeys(config.models, state), self.catalog_store.catalog)
        self.gateway = Gateway(view, dict.fromkeys(config.models, backend), self)
        self.scan()

    def scan(self):
        with ThreadPoolExecutor(1) as thread:  # in the console's tests, Playwright's loop runs in this one
            self.catalog_store.scan(thread.submit(asyncio.run, self.stores.scan()).result().warnings)

    async def refresh(self):
        self.gateway.update(self.snapshot())

    async def metrics(self):
        return self.gateway.meter.samples


@cache
def _application(api_key):
    """Building one takes longer than most tests do, so they share it and bring their own gateway."""
    config = parse_config({"models": MODELS})
    return create_app(
        Gateway(RegistryView(config, dict.fromkeys(MODELS, READY), Catalog()), {}, None), api_key, "admin"
    )


@contextmanager
def serving(state_dir, api_key=None, models=MODELS, **args):
    """Gives a client that has the admin key, with the server's `backend` and `registry`."""
    backend, app = TrialBackend(), _application(api_key)
    registry = Registry(
        parse_config({"models": models, "state_dir": str(state_dir), **args}), state_dir, backend
    )
    app.state.gateway = registry.gateway
    with TestClient(app, headers=ADMIN) as client:
        client.backend, client.registry = backend, registry
        client.portal.call(registry.refresh)
        runner = client.portal.start_task_soon(BatchRunner(app, registry.gateway).run)
        try:
            yield client
        finally:
            runner.cancel()
