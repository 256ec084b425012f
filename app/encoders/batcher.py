"""What the embedder and the reranker share: many requests in, few forward passes, an outcome for each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from app.config import EmbedderConfig, RerankerConfig
from app.devices import pick_device, pick_dtype
from app.encoders.outcomes import answer_each
from app.encoders.passes import Vectors, in_passes, token_budget, within_memory
from app.encoders.threads import Lanes, limit_threads
from app.errors import InvalidRequest, ModelFault, RoundhouseError
from app.messages import EmbedRequest, ModelInfo, RerankRequest


@dataclass(frozen=True)
class Input:
    """One row of a forward pass."""

    ids: list[int]
    truncated: bool

    def __len__(self) -> int:
        return len(self.ids)


Request = TypeVar("Request", EmbedRequest, RerankRequest)
InputT = TypeVar("InputT", bound=Input)
Answer = TypeVar("Answer")


class Batcher(ABC, Generic[Request, InputT, Answer]):
    info: ModelInfo
    item: str  # what error messages call one of a request's inputs

    def __init__(self, name: str, config: EmbedderConfig | RerankerConfig, threads: int) -> None:
        limit_threads(threads)
        self._name = name
        self._config = config
        self._device = pick_device(config)
        self._dtype = pick_dtype(config, self._device)
        self._lanes = Lanes(threads if self._device.type == "cpu" else 1)

    @abstractmethod
    def _prepare(self, request: Request, truncate: bool) -> list[InputT]:
        """The request's rows, or an error if it is not valid."""

    @abstractmethod
    def _forward(self, inputs: list[InputT]) -> Vectors:
        """One pass, over the rows of any requests."""

    @abstractmethod
    def _answer(self, request: Request, vectors: Vectors, tokens: int, truncated: int) -> Answer: ...

    def _serve(self, requests: list[Request]) -> list[Answer | RoundhouseError]:
        return answer_each(requests, self._admit, self._run, self._outcome)

    def _run(self, rows: list[InputT]) -> Vectors:
        with self._lanes.caller():
            return in_passes(self._take_turn, rows, token_budget(self._device))

    def _admit(self, request: Request) -> list[InputT]:
        request.target.check_name(self._name)
        request.target.check(self.info.fingerprint)
        return self._prepare(request, self._config.truncate if request.truncate is None else request.truncate)

    def _check_count(self, count: int, param: str) -> None:
        most = self._config.max_inputs
        if not 1 <= count <= most:
            raise InvalidRequest(f"A request takes 1 to {most} {self.item}s, not {count}.", param)

    def _take_turn(self, inputs: list[InputT]) -> Vectors:
        return self._lanes.submit(partial(within_memory, self._forward), inputs).result()

    def _outcome(self, request: Request, inputs: list[InputT], vectors: Vectors) -> Answer | ModelFault:
        finite = np.isfinite(vectors).all(axis=1)
        if not finite.all():
            culprit = f"{self.item} {finite.argmin()}"
            return ModelFault(
                f"Model '{self._name}' gave NaN or infinity for {culprit} in {self.info.dtype}."
            )
        return self._answer(request, vectors, sum(map(len, inputs)), sum(row.truncated for row in inputs))
