"""The request path that the embedder, the reranker and the classifier share."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sized
from itertools import islice
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from app.config import EncoderConfig
from app.encoders.executor import ForwardExecutor, limit_threads
from app.encoders.micro_batches import (
    FloatArray,
    group_by_length,
    halve_on_oom,
    run_micro_batches,
    token_budget,
)
from app.encoders.model_cache import ModelCache, can_use_onnx
from app.encoders.models.files import load_errors
from app.errors import InvalidRequest, ModelFault, RoundhouseError
from app.messages import ClassifyRequest, EmbedRequest, ModelInfo, RerankRequest


class HasInfo(Protocol):
    """What the batcher needs of a loaded model."""

    @property
    def info(self) -> ModelInfo: ...


ConfigT = TypeVar("ConfigT", bound=EncoderConfig)
ModelT = TypeVar("ModelT", bound=HasInfo)
RequestT = TypeVar("RequestT", EmbedRequest, RerankRequest, ClassifyRequest)
InputT = TypeVar("InputT", bound=Sized)  # its length is its number of tokens
ResultT = TypeVar("ResultT")


class EncoderBatcher(ABC, Generic[ConfigT, ModelT, RequestT, InputT, ResultT]):
    """The base class of a model that serves a batch of requests in as few forward passes as it can.

    It tokenizes each request, regroups the inputs of all of them into micro-batches, runs those, and gives
    each request its own result or error. Calls from several threads interleave between micro-batches.
    """

    input_noun = "input"  # what error messages call one of a request's inputs
    is_serial = False  # whether all forward passes must run on one thread

    def __init__(self, name: str, config: ConfigT, folder: Path, threads: int) -> None:
        self._name, self._config = name, config
        with load_errors(folder):
            cache = ModelCache(config, folder) if can_use_onnx(config) else None
            cached: ModelT | None = cache.load(threads) if cache else None
            device = "cpu" if cached else _device_for_torch(config)
            limit_threads(threads)
            self._executor = ForwardExecutor(threads if device == "cpu" else 1, self.is_serial)
            # A model loads on the thread that runs it, because CUDA's libraries initialise for each thread.
            self._model: ModelT = cached or self._executor.submit(self._load, folder, threads).result()
        if self.info.runtime == "onnx" and not cached:
            if cache:
                cache.save(self._model)
            gc.collect()  # only reference cycles still hold the torch model

    @property
    def info(self) -> ModelInfo:
        return self._model.info

    @abstractmethod
    def _load(self, folder: Path, threads: int) -> ModelT:
        """Load the model from its checkpoint. Import torch only here, as a cached model does not need it."""

    @abstractmethod
    def _tokenize(self, request: RequestT) -> list[InputT]:
        """Return the request's inputs, or raise if the request is invalid."""

    @abstractmethod
    def _forward(self, inputs: list[InputT]) -> FloatArray:
        """Run the model on one micro-batch, which may mix the inputs of several requests."""

    @abstractmethod
    def _postprocess(self, request: RequestT, inputs: list[InputT], outputs: FloatArray) -> ResultT:
        """Build a request's result from the model's outputs for its inputs."""

    def encode(self, requests: list[RequestT]) -> list[ResultT | RoundhouseError]:
        """Return a result or an error for each request, in order. It is thread-safe."""
        results: dict[int, ResultT | RoundhouseError] = {}
        tokenized: dict[int, list[InputT]] = {}
        for index, request in enumerate(requests):
            try:
                request.target.check_name(self._name)
                request.target.check(self.info.fingerprint)
                tokenized[index] = self._tokenize(request)
            except RoundhouseError as error:
                results[index] = error

        try:
            outputs = iter(self._run([item for inputs in tokenized.values() for item in inputs]))
        except ModelFault as fault:
            # Each request is retried alone, so that only the one which caused the fault fails.
            return [fault] if len(requests) == 1 else [self.encode([request])[0] for request in requests]

        for index, inputs in tokenized.items():
            own = np.stack(list(islice(outputs, len(inputs))))
            results[index] = self._non_finite_error(own) or self._postprocess(requests[index], inputs, own)
        return [results[index] for index in range(len(requests))]

    def _run(self, inputs: list[InputT]) -> list[FloatArray]:
        with self._executor.active_caller():
            return run_micro_batches(self._execute, inputs, self._group(inputs))

    def _group(self, inputs: list[InputT]) -> Iterable[list[int]]:
        """Return the indices of the inputs in each micro-batch."""
        return group_by_length(list(map(len, inputs)), token_budget(self.info.device))

    def _execute(self, inputs: list[InputT]) -> FloatArray:
        """Run one micro-batch on the executor, and wait for it."""
        return self._executor.submit(halve_on_oom, self._forward, inputs).result()

    def _check_count(self, count: int, limit: int, param: str) -> None:
        if not 1 <= count <= limit:
            raise InvalidRequest(f"A request takes 1 to {limit} {self.input_noun}s, not {count}.", param)

    def _non_finite_error(self, outputs: FloatArray) -> ModelFault | None:
        finite = np.isfinite(outputs).all(axis=1)
        if finite.all():
            return None
        subject = f"{self.input_noun} {finite.argmin()}"
        return ModelFault(f"Model '{self._name}' gave NaN or infinity for {subject} in {self.info.dtype}.")


def _device_for_torch(config: EncoderConfig) -> str:
    from app.kernels.devices import pick_device

    return pick_device(config).type
