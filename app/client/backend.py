"""The in-process stand-in for Ray's deployments."""

import asyncio
import math
import shutil
import tempfile
import threading
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from app import sources
from app.config import Config
from app.engine.async_engine import AsyncEngine
from app.errors import InvalidRequest
from app.gateway.backend import OnRelease, OnStart
from app.gateway.gateway import Gateway
from app.kernels.devices import IN_USERS_PROCESS
from app.messages import Delta, GenerateRequest, Result, Started, UnaryRequest
from app.metrics import MetricSamples
from app.models.checkpoint import read_config
from app.models.memory import check_fits
from app.models.preflight import check_before_download
from app.models.registry import native_class
from app.registry.catalog import AdapterEntry
from app.registry.local import LocalRegistry
from app.registry.state import ModelState
from app.registry.view import RegistryView
from app.sources.adapter_files import served_files

_SLOTS = 2**20  # the engine admits what its KV pool holds, and the rest waits there
_SCAN_PERIOD_S = 1.0
_build_lock = threading.Lock()  # transformers builds one model at a time


@dataclass(frozen=True)
class ModelFolders:
    """The downloaded files of a generator and of its draft model."""

    base: Path
    draft: Path | None

    @classmethod
    def fetch(cls, config: Config) -> Self:
        [model] = config.generators.values()
        check_before_download(model.source, model.revision)
        stages = range(len(model.pipeline_stages) or 1)
        check_fits(model, {}, dict.fromkeys(stages, float(torch.cuda.is_available())))
        draft = sources.fetch(model.draft_model) if model.draft_model else None
        return cls(sources.fetch(model.source, model.revision), draft)

    @property
    def built_by_transformers(self) -> bool:
        """Whether transformers builds a model here, which patches torch for every thread meanwhile."""
        return not all(native_class(read_config(folder)) for folder in (self.base, self.draft) if folder)


class LocalBackend(LocalRegistry):
    """Runs the config's one generator in this process, as a gateway's `Backend` and `RegistryClient`."""

    def __init__(self, config: Config, folders: ModelFolders, state_dir: Path) -> None:
        [(self._name, model)] = config.generators.items()
        self._model = model
        super().__init__(config, state_dir)
        self._store, self._copies = self.catalog_store, state_dir / "adapters"
        self._copies.mkdir()
        threads = model.threads or torch.get_num_threads()
        IN_USERS_PROCESS.set(True)
        with _build_lock:
            self.generator = AsyncEngine(self._name, model, folders.base, threads, folders.draft)
        state = ModelState("ready", 1, _SLOTS, math.inf, self.generator.info)
        view = RegistryView(config, {self._name: state}, self._store.catalog)
        self.gateway = Gateway(view, {self._name: self}, self)

    async def preload(self) -> None:
        await self.generator.preload(self._store.catalog.preloaded(self._name))

    def warnings(self) -> list[str]:
        catalog, states = self._store.catalog, self.generator.adapter_states()
        notes = {
            name: adapter.error or getattr(states.get(adapter.digest or ""), "note", None)
            for name, adapter in catalog.adapters.items()
        }
        of_adapters = [f"Adapter '{name}': {note}" for name, note in notes.items() if note]
        return [*self.generator.info.warnings, *catalog.warnings, *of_adapters]

    async def watch(self) -> None:
        while self._model.adapter_dir:
            await asyncio.sleep(_SCAN_PERIOD_S)
            await asyncio.to_thread(self._store.scan)
            await self.refresh()

    # Backend

    def generate(self, request: GenerateRequest, on_release: OnRelease) -> AsyncGenerator[Started | Delta]:
        return self.generator.generate(request)

    async def call(self, request: UnaryRequest[Result], on_start: OnStart) -> Result:
        on_start()
        return await self.generator.call(request)

    # RegistryClient

    async def refresh(self) -> None:
        self.generator.set_power(self._store.catalog.power_percents[self._name])
        self.gateway.update(self.snapshot())

    async def look_up(self, name: str) -> None:
        """Read again only a watched or unknown adapter. Other folders may since hold a different one."""
        known = self._store.catalog.adapters.get(name)
        if not (known and known.digest) or known.origin == "adapter_dir":
            await asyncio.to_thread(self._store.look_up, name)
        await self.refresh()

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        adapter = await super().inspect(adapter)
        if not sources.is_local(adapter.source):
            return adapter
        return await asyncio.to_thread(self._copy, adapter)

    async def metrics(self) -> MetricSamples:
        return self.gateway.meter.samples

    def _copy(self, adapter: AdapterEntry) -> AdapterEntry:
        """Make a private copy of an adapter, as a training loop soon overwrites the folder that it came from.

        This also removes the copies that the catalog no longer uses, so only one call may run at a time.
        """
        catalog = self._store.catalog
        in_use = {Path(each.source).parent for each in (catalog.adapters | catalog.adapter_versions).values()}
        for unused in set(self._copies.iterdir()) - in_use:
            shutil.rmtree(unused)
        original = sources.fetch(adapter.source)  # a GGUF file is converted
        try:
            copy = Path(tempfile.mkdtemp(dir=self._copies), original.name)  # errors then give the user's name
            for name, file in served_files(original).items():
                (copy / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy / name)
        except OSError as error:
            raise InvalidRequest(f"Cannot copy {original} to {self._copies}: {error.strerror}.") from None
        return replace(adapter, source=str(copy))
