"""The request path that the embedder, the reranker and the classifier share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sized
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from app.config import BackendConfig
from app.devices import pick_device, pick_dtype
from app.encoders.executor import ForwardExecutor, limit_threads
from app.encoders.micro_batches import (
    FloatArray,
    group_by_length,
    halve_on_oom,
    run_micro_batches,
    token_budget,
)
from app.errors import InvalidRequest, ModelFault, RoundhouseError
from app.messages import ClassifyRequest, EmbedRequest, ModelInfo, RerankRequest

RequestT = TypeVar("RequestT", EmbedRequest, RerankRequest, ClassifyRequest)
InputT = TypeVar("InputT", bound=Sized)  # its length is its number of tokens
ResultT = TypeVar("ResultT")


class EncoderBatcher(ABC, Generic[RequestT, InputT, ResultT]):
    """The base class of a model that serves a batch of requests in as few forward passes as it can.

    It tokenizes each request, regroups the inputs of all of them into micro-batches, runs those, and gives
    each request its own result or error. Calls from several threads interleave between micro-batches.
    """

    info: ModelInfo
    input_noun = "input"  # what error messages call one of a request's inputs

    def __init__(self, name: str, config: BackendConfig, threads: int) -> None:
        limit_threads(threads)
        self._name = name
        self._device = pick_device(config)
        self._dtype = pick_dtype(config, self._device)
        self._token_budget = token_budget(self._device)
        self._executor = self._create_executor(threads)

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
        return group_by_length(list(map(len, inputs)), self._token_budget)

    def _execute(self, inputs: list[InputT]) -> FloatArray:
        """Run one micro-batch on the executor, and wait for it."""
        return self._executor.submit(halve_on_oom, self._forward, inputs).result()

    def _create_executor(self, threads: int) -> ForwardExecutor:
        return ForwardExecutor(threads if self._device.type == "cpu" else 1)

    def _check_count(self, count: int, limit: int, param: str) -> None:
        if not 1 <= count <= limit:
            raise InvalidRequest(f"A request takes 1 to {limit} {self.input_noun}s, not {count}.", param)

    def _non_finite_error(self, outputs: FloatArray) -> ModelFault | None:
        finite = np.isfinite(outputs).all(axis=1)
        if finite.all():
            return None
        subject = f"{self.input_noun} {finite.argmin()}"
        return ModelFault(f"Model '{self._name}' gave NaN or infinity for {subject} in {self.info.dtype}.")
