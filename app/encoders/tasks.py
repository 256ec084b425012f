"""The tasks: what a base model or an adapter does with a request, before and after its forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from app.config import InputLimits
from app.encoders.logits import LogitHead
from app.encoders.micro_batches import FloatArray, normalize
from app.encoders.models.tokenizer import EncoderTokenizer, PairTokenizer, TokenizedInput, count_tokens
from app.encoders.runner import EncoderRow, Runner
from app.errors import InvalidRequest
from app.messages import (
    Classification,
    ClassifyPairsRequest,
    ClassifyRequest,
    Embeddings,
    EmbedRequest,
    EncoderRequest,
    ModelInfo,
    RerankRequest,
    Scores,
    SparseEmbeddings,
    SparseEmbedRequest,
)


class Task(ABC):
    """The base class of a model as requests see it. Tasks that have the same runner share its passes."""

    info: ModelInfo
    runner: Runner[Any]
    request_types: tuple[type[EncoderRequest], ...]  # those that it answers
    purpose: str  # ends the sentence "The model ...", in the error for any other request

    @abstractmethod
    def tokenize(self, request: Any) -> Sequence[Any]:
        """Return the inputs for the runner, or raise if the request is invalid."""

    @abstractmethod
    def finish(self, request: Any, inputs: Sequence[Any], outputs: list[FloatArray]) -> Any:
        """Build a request's result from the runner's outputs for its inputs."""


class PromptedTokenizer(NamedTuple):
    """One of an embedding model's prompts: its text, a tokenizer that prepends it, and its head."""

    text: str
    tokenizer: EncoderTokenizer
    head: Any


@dataclass
class EmbeddingTask(Task):
    """Turns texts or token ids into vectors, which are sparse if the model's pooling is SPLADE's."""

    info: ModelInfo
    runner: Runner[EncoderRow]
    limits: InputLimits
    prompts: dict[str | None, PromptedTokenizer]  # the default is under None
    lora: Any = None

    def __post_init__(self) -> None:
        self.request_types, self.purpose = (EmbedRequest,), "gives dense vectors, at /v1/embeddings"
        if self.info.pooling == "splade":
            self.request_types, self.purpose = (SparseEmbedRequest,), "gives sparse vectors, at /embed_sparse"

    def tokenize(self, request: EmbedRequest | SparseEmbedRequest) -> list[EncoderRow]:
        _check_count(len(request.inputs), self.limits, "inputs", "input")
        dimensions = request.dimensions if isinstance(request, EmbedRequest) else None
        if dimensions is not None and not 1 <= dimensions <= (self.info.dim or 0):
            message = (
                f"Model '{request.target.model}' gives 1 to {self.info.dim} dimensions, not {dimensions}."
            )
            raise InvalidRequest(message, "dimensions")
        _, tokenizer, head = self._select_prompt(request)
        if request.max_tokens or request.truncate_left:
            tokenizer = tokenizer.with_truncation(request.max_tokens, request.truncate_left)
        return to_rows(tokenizer.encode(request.inputs, _truncates(request, self.limits)), head, self.lora)

    def finish(
        self,
        request: EmbedRequest | SparseEmbedRequest,
        inputs: Sequence[EncoderRow],
        outputs: list[FloatArray],
    ) -> Embeddings | SparseEmbeddings:
        if isinstance(request, SparseEmbedRequest):
            indices, values = [each[0].astype(np.int32) for each in outputs], [each[1] for each in outputs]
            return SparseEmbeddings(self.info.fingerprint, indices, values, *count_tokens(inputs))
        vectors = np.stack(outputs)[:, : request.dimensions]
        vectors = np.ascontiguousarray(normalize(vectors) if request.normalize else vectors)
        return Embeddings(self.info.fingerprint, vectors, *count_tokens(inputs))

    def _select_prompt(self, request: EmbedRequest | SparseEmbedRequest) -> PromptedTokenizer:
        name = request.prompt_name
        if name not in self.prompts:
            names = sorted(filter(None, self.prompts))
            message = f"Model '{request.target.model}' has the prompts {names}, not '{name}'."
            raise InvalidRequest(message, "prompt_name")
        if name and self.prompts[name].text and not isinstance(request.inputs[0], str):
            raise InvalidRequest("Token ids are taken as they are, so no prompt can be added.", "prompt_name")
        return self.prompts[name]


@dataclass
class ScoringTask(Task):
    """Gives a logit for each label to texts or to pairs of texts. With a single label, it can rerank."""

    info: ModelInfo
    runner: Runner[EncoderRow]
    limits: InputLimits
    labels: LogitHead
    texts: EncoderTokenizer | None  # each is None if the model was not made for such inputs
    pairs: PairTokenizer | None
    activation: Callable[[FloatArray], FloatArray] = np.asarray  # from a reranker's logits to its scores
    head: Any = None
    lora: Any = None

    def __post_init__(self) -> None:
        self.request_types = (ClassifyRequest,) if self.texts else ()
        self.purpose = "classifies single texts"
        if self.pairs and len(self.labels.labels) == 1:
            self.request_types += (ClassifyPairsRequest, RerankRequest)
            self.purpose = "scores pairs of texts"
        elif self.pairs:
            self.request_types += (ClassifyPairsRequest,)
            self.purpose = f"gives {len(self.labels.labels)} scores for each input, at /predict"

    def tokenize(self, request: ClassifyRequest | ClassifyPairsRequest | RerankRequest) -> list[EncoderRow]:
        truncate = _truncates(request, self.limits)
        if isinstance(request, ClassifyRequest):
            assert self.texts
            _check_count(len(request.texts), self.limits, "inputs", "input")
            if request.features:
                raise InvalidRequest(f"Model '{request.target.model}' takes no features.", "features")
            return to_rows(self.texts.encode(request.texts, truncate), self.head, self.lora)
        assert self.pairs
        _check_count(len(request.pairs), self.limits, "documents", "documents")
        tokenizer = self.pairs.with_truncation(
            request.max_tokens, request.truncate_left, request.max_document_tokens
        )
        return to_rows(tokenizer.encode(request.pairs, truncate), self.head, self.lora)

    def finish(
        self, request: EncoderRequest, inputs: Sequence[EncoderRow], outputs: list[FloatArray]
    ) -> Scores | Classification:
        logits, counts = np.stack(outputs), count_tokens(inputs)
        if isinstance(request, RerankRequest):
            return Scores(self.info.fingerprint, self.activation(logits)[:, 0], logits[:, 0], *counts)
        labels = self.labels
        if isinstance(request, ClassifyPairsRequest) and len(labels.labels) == 1:
            labels = LogitHead(labels.labels)  # a reranker that was trained by regression keeps its sigmoid
        return Classification(
            self.info.fingerprint, labels.labels, labels.scores(logits), *counts, logits, ignores_history=True
        )


def to_rows(inputs: Sequence[TokenizedInput], head: Any, lora: Any) -> list[EncoderRow]:
    return [EncoderRow(item.ids, item.truncated, item.type_ids, head, lora) for item in inputs]


def _truncates(request: EncoderRequest, limits: InputLimits) -> bool:
    return limits.truncate if request.truncate is None else request.truncate


def _check_count(count: int, limits: InputLimits, noun: str, param: str) -> None:
    if not 1 <= count <= limits.max_inputs:
        raise InvalidRequest(f"A request takes 1 to {limits.max_inputs} {noun}, not {count}.", param)
