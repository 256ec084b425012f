"""What the gateway would ask of Ray's deployments, answered in this process."""

import asyncio
import math
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import NoReturn

import torch

from app import sources
from app.api.backends import ModelState, OnStart, View
from app.api.directory import Directory
from app.api.gateway import Gateway
from app.api.metrics import Tallies
from app.catalog.entries import Adapter, Change
from app.catalog.keeper import Keeper
from app.chat.generator import TextGenerator
from app.config import Config
from app.errors import InvalidRequest
from app.messages import Delta, GenerateRequest, Prompt, Started, Target

_SLOTS = 2**20  # the engine admits what its KV pool holds, and the rest waits there
_SCAN_PERIOD_S = 1.0


class LocalBackend:
    """The one generator of `config`. It is the gateway's Backend, and its Registrar too."""

    def __init__(self, config: Config, state_dir: Path) -> None:
        [(self._name, model)] = config.generators.items()
        self._model = model
        self._keeper = Keeper(config, state_dir, {})
        folder = sources.fetch(model.source, model.revision)
        draft = sources.fetch(model.draft_model) if model.draft_model else None
        threads = torch.get_num_threads()
        try:
            self.generator = TextGenerator(self._name, model, folder, {}, model.threads or threads, draft)
        finally:
            torch.set_num_threads(threads)  # the kernels change it, but here it is the caller's
        state = ModelState("ready", 1, _SLOTS, math.inf, self.generator.info)
        directory = Directory(config, {self._name: state}, self._keeper.catalog)
        self.gateway = Gateway(directory, {self._name: self}, self)

    async def preload(self) -> None:
        await self.generator.preload(self._keeper.catalog.preloaded(self._name, self._model.preload))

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
        await asyncio.to_thread(self._keeper.look_up, name)
        await self.refresh()

    async def inspect(self, adapter: Adapter) -> Adapter:
        return await asyncio.to_thread(self._keeper.inspect, adapter)

    async def change(self, change: Change) -> None:
        await asyncio.to_thread(self._keeper.apply, change)
        await self.refresh()

    async def tallies(self) -> Tallies:
        return self.gateway.meter.tallies
