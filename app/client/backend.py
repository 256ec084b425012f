"""What the gateway would ask of Ray's deployments, answered in this process."""

import asyncio
import math
import threading
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import torch

from app import sources
from app.client.copies import Copies
from app.config import Config
from app.devices import IN_USERS_PROCESS
from app.engine.async_engine import TextGenerator
from app.errors import InvalidRequest
from app.gateway.backend import ModelState, OnStart, View
from app.gateway.directory import Directory
from app.gateway.gateway import Gateway
from app.messages import Delta, GenerateRequest, Prompt, Started, Target
from app.metrics import Tallies
from app.models.checkpoint import read_config
from app.models.llama import is_llama_shaped
from app.registry.catalog import Adapter, Change
from app.registry.store import Keeper

_SLOTS = 2**20  # the engine admits what its KV pool holds, and the rest waits there
_SCAN_PERIOD_S = 1.0
_building = threading.Lock()  # transformers builds one model at a time


@dataclass(frozen=True)
class Folders:
    base: Path
    draft: Path | None

    @classmethod
    def fetch(cls, config: Config) -> Self:
        [model] = config.generators.values()
        draft = sources.fetch(model.draft_model) if model.draft_model else None
        return cls(sources.fetch(model.source, model.revision), draft)

    @property
    def built_by_transformers(self) -> bool:
        """While it builds a model, it patches torch and itself for every thread of the process."""
        return not all(is_llama_shaped(read_config(folder)) for folder in (self.base, self.draft) if folder)


class LocalBackend:
    """The one generator of `config`. It is the gateway's Backend, and its Registrar too."""

    def __init__(self, config: Config, folders: Folders, state_dir: Path) -> None:
        [(self._name, model)] = config.generators.items()
        self._model = model
        self._keeper, self._copies = Keeper(config, state_dir, {}), Copies(state_dir / "adapters")
        threads = model.threads or torch.get_num_threads()
        IN_USERS_PROCESS.set(True)
        with _building:
            self.generator = TextGenerator(self._name, model, folders.base, {}, threads, folders.draft)
        state = ModelState("ready", 1, _SLOTS, math.inf, self.generator.info)
        directory = Directory(config, {self._name: state}, self._keeper.catalog)
        self.gateway = Gateway(directory, {self._name: self}, self)

    async def preload(self) -> None:
        await self.generator.preload(self._keeper.catalog.preloaded(self._name, self._model.preload))

    def warnings(self) -> list[str]:
        catalog, states = self._keeper.catalog, self.generator.adapter_states()
        notes = {
            name: adapter.error or getattr(states.get(adapter.digest or ""), "note", None)
            for name, adapter in catalog.adapters.items()
        }
        of_adapters = [f"Adapter '{name}': {note}" for name, note in notes.items() if note]
        return [*self.generator.info.warnings, *catalog.warnings, *of_adapters]

    async def watch(self) -> None:
        while self._model.adapter_dir:
            await asyncio.sleep(_SCAN_PERIOD_S)
            await asyncio.to_thread(self._keeper.scan)
            await self.refresh()

    # Backend

    def reconnect(self) -> None:
        pass

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta]:
        return self.generator.generate(request)

    async def tokenize(self, target: Target, prompt: Prompt, on_start: OnStart) -> list[int]:
        on_start()
        return await self.generator.tokenize(target, prompt)

    async def detokenize(self, target: Target, tokens: list[int], on_start: OnStart) -> str:
        on_start()
        return await self.generator.detokenize(target, tokens)

    async def _refuse(self, request: object, on_start: OnStart) -> NoReturn:
        raise InvalidRequest("A LocalClient only generates.")

    embed = rerank = classify = _refuse

    # Registrar

    async def refresh(self) -> None:
        self.gateway.directory.update(View({}, self._keeper.catalog))

    async def look_up(self, name: str) -> None:
        """Only a watched folder means whatever is in it now. Elsewhere, new files may be another policy."""
        known = self._keeper.catalog.adapters.get(name)
        if not (known and known.digest) or known.origin == "adapter_dir":
            await asyncio.to_thread(self._keeper.look_up, name)
        await self.refresh()

    async def inspect(self, adapter: Adapter) -> Adapter:
        adapter = await asyncio.to_thread(self._keeper.inspect, adapter)
        if not sources.is_local(adapter.source):
            return adapter
        return await asyncio.to_thread(self._copies.take, adapter, self._keeper.catalog)

    async def change(self, change: Change) -> None:
        await asyncio.to_thread(self._keeper.apply, change)
        await self.refresh()

    async def tallies(self) -> Tallies:
        return self.gateway.meter.tallies
