"""An in-process registry whose models can be changed, with the real checks and scripted loads."""

import asyncio
import threading
from dataclasses import replace

from app.config.spec import ModelSpec
from app.controller.planning import plan_model
from app.errors import InvalidRequest
from app.registry.changes import SetModel
from app.registry.models import ConfiguredModels
from app.sources.revisions import pin_revisions
from tests.http.conftest import READY
from tests.registry.in_process import Registry, TrialBackend


class LiveRegistry(Registry):
    """A load waits until `may_load` is set. It then fails if `load_errors` has the model's name."""

    def __init__(self, config, state_dir):
        self.may_load, self.load_errors, self._loading = threading.Event(), {}, set()
        self.may_load.set()
        super().__init__(config, state_dir, TrialBackend())
        specs = {
            name: ModelSpec(model, {}, pin_revisions(model, None)) for name, model in config.models.items()
        }
        self.catalog_store.configure(ConfiguredModels(config, specs))
        self.gateway.update(self.snapshot())

    def snapshot(self):
        models = self.catalog_store.catalog.specs
        states = {name: replace(READY, is_changing=name in self._loading) for name in models}
        return replace(super().snapshot(), states=states)

    async def plan_model(self, name, body, etag):
        return plan_model(self.catalog_store, name, body, lambda spec: None, etag)

    async def change(self, change):
        if isinstance(change, SetModel) and change.spec:
            await self._load(change.name)
        self.catalog_store.apply(change)
        await self.refresh()

    async def _load(self, name):
        self._loading.add(name)
        await self.refresh()
        while not self.may_load.is_set():
            await asyncio.sleep(0.01)
        self._loading.remove(name)
        await self.refresh()
        if name in self.load_errors:
            raise InvalidRequest(self.load_errors[name])
