"""The request path that the embedder, the reranker and the router share, with their adapters."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from app.config import EncoderConfig
from app.encoders.executor import limit_threads
from app.encoders.micro_batches import FloatArray
from app.encoders.models.files import load_errors, model_files
from app.encoders.runner import Runner
from app.encoders.tasks import Task
from app.errors import InvalidRequest, LoadError, ModelFault, ModelIdentityMismatch, RoundhouseError
from app.lora.cache import AdapterCache, LoadResult
from app.lora.reading import read_unchanged
from app.messages import AdapterFiles, EncoderRequest, LoadAdapterRequest, ModelInfo, RerankRequest
from app.sources import fetch_adapter, fingerprint
from app.sources.adapter_files import adapter_fingerprint, estimate_bytes
from app.sources.encoder_adapters import encoder_folder

if TYPE_CHECKING:
    from app.encoders.native.model import NativeModel

ConfigT = TypeVar("ConfigT", bound=EncoderConfig)
Adapters = Mapping[AdapterFiles, Task | RoundhouseError]


class EncoderBatcher(ABC, Generic[ConfigT]):
    """The base class of a model that serves a batch of requests in as few forward passes as it can.

    It tokenizes each request for the base model or an adapter, regroups the inputs of all of them into
    micro-batches, runs those, and gives each request its own result or error.
    """

    def __init__(self, name: str, config: ConfigT, folder: Path, threads: int) -> None:
        self._name, self._config, self._folder, self._threads = name, config, folder, threads
        self._native: NativeModel | None = None
        self._native_lock = threading.Lock()
        limit_threads(threads)
        with load_errors(folder):
            self._files = self._fingerprint_files()
            self.task = self._load()
        self.adapters = AdapterCache(
            self._load_adapter, _estimate_bytes, int(config.adapter_cache_gb * 2**30)
        )

    @property
    def info(self) -> ModelInfo:
        return self.task.info

    @abstractmethod
    def _load(self) -> Task:
        """Load the base model. Import torch only here, as a cached router does not need it."""

    async def load_adapters(self, wanted: Sequence[AdapterFiles | None]) -> Adapters:
        """Return each adapter's task, or why it cannot be loaded.

        The cache may evict one while its batch runs. A batch that held them all could wait for room for ever.
        """

        async def load(files: AdapterFiles) -> Task | RoundhouseError:
            try:
                async with self.adapters.use(files) as task:
                    return task
            except RoundhouseError as error:
                return error

        distinct = [files for files in set(wanted) if files and files.base == self._name]
        return (
            dict(zip(distinct, await asyncio.gather(*map(load, distinct)), strict=True)) if distinct else {}
        )

    async def try_adapter(self, request: LoadAdapterRequest) -> str:
        """Load an adapter and return its fingerprint, or raise if it cannot be served."""
        request.target.check_name(self._name)
        assert request.target.adapter
        async with self.adapters.use(request.target.adapter) as task:
            if missing := sorted(set(request.labels) - set(task.info.labels)):
                raise LoadError(
                    f"It has no label '{missing[0]}', which a router that asks it has a route for."
                )
            return task.info.fingerprint

    def encode(self, requests: Sequence[EncoderRequest], adapters: Adapters | None = None) -> list[Any]:
        """Return a result or an error for each request, in order. It is thread-safe."""
        results: dict[int, Any] = {}
        tokenized = defaultdict[Runner[Any], list[tuple[int, Task, Sequence[Any]]]](list)
        for index, request in enumerate(requests):
            try:
                task = self._task_for(request, adapters or {})
                inputs = task.tokenize(request)
                tokenized[task.runner].append((index, task, inputs))
            except RoundhouseError as error:
                results[index] = error

        for runner, group in tokenized.items():
            try:
                outputs = iter(runner.run([item for _, _, inputs in group for item in inputs]))
            except ModelFault as fault:
                # Each request is retried alone, so that only the one which caused the fault fails.
                for index, _, _ in group:
                    results[index] = self.encode([requests[index]], adapters)[0] if len(group) > 1 else fault
                continue
            for index, task, inputs in group:
                request, own = requests[index], list(islice(outputs, len(inputs)))
                results[index] = _non_finite_error(request, task, own) or task.finish(request, inputs, own)
        return [results[index] for index in range(len(requests))]

    def _task_for(self, request: EncoderRequest, adapters: Adapters) -> Task:
        target = request.target
        target.check_name(self._name)
        task = adapters[target.adapter] if target.adapter else self._base_task(request)
        if isinstance(task, RoundhouseError):
            raise task
        target.check(task.info.fingerprint)
        if isinstance(request, task.request_types):
            return task
        if target.adapter or self._config.role in (request.kind, *request.other_kinds):
            raise InvalidRequest(
                f"Model '{target.model}' cannot answer this route: it {task.purpose}.", "model"
            )
        raise ModelIdentityMismatch(f"This replica's '{self._name}' is of kind '{self._config.role}'.")

    def _base_task(self, request: EncoderRequest) -> Task:
        return self.task

    def _native_model(self) -> "NativeModel":
        """Return the model on our kernels. If the base runs otherwise, this loads a second copy of it."""
        from app.encoders.native.model import NativeModel

        with self._native_lock, load_errors(self._folder):
            if self._native is None:
                # Like the base, it computes in float32 unless it is quantised.
                config = self._config.model_copy(
                    update={
                        "arithmetic": "fast"
                        if self._config.quantization or self.info.device != "cpu"
                        else "exact"
                    }
                )
                native = NativeModel.of_source(config, encoder_folder(self._folder), self._threads)
                if self._fingerprint_files() != self._files:
                    raise LoadError(
                        f"The files of '{self._name}' have changed since it was loaded. Reload it."
                    )
                self._native = native
            return self._native

    def _fingerprint_files(self) -> str:
        return fingerprint(model_files(encoder_folder(self._folder)))

    def _load_adapter(self, files: AdapterFiles) -> LoadResult[Task]:
        from app.encoders.native.adapters import load_adapter

        if getattr(self._config, "factory", None):
            raise LoadError(f"'{self._name}' is a custom module, which takes no adapters.")
        model, own = self._native_model(), adapter_fingerprint(self.info.fingerprint, files.digest)
        return read_unchanged(files, lambda folder: load_adapter(model, folder, own, files))


def _estimate_bytes(files: AdapterFiles) -> int:
    return estimate_bytes(fetch_adapter(files))


def _non_finite_error(request: EncoderRequest, task: Task, outputs: list[FloatArray]) -> ModelFault | None:
    if np.isfinite(np.concatenate(outputs, axis=-1)).all():
        return None
    index = next(index for index, output in enumerate(outputs) if not np.isfinite(output).all())
    subject = f"{'document' if isinstance(request, RerankRequest) else 'input'} {index}"
    return ModelFault(
        f"Model '{request.target.model}' gave NaN or infinity for {subject} in {task.info.dtype}."
    )
