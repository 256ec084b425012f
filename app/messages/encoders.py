"""The requests to an embedder, a reranker or a router, and their results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from app.messages.base import ModelInfo, UnaryRequest


@dataclass(frozen=True)
class EmbedRequest(UnaryRequest["Embeddings"]):
    """A request for an embedding of each input."""

    kind = "embedder"
    inputs: list[str] | list[list[int]]
    normalize: bool = True
    truncate: bool | None = None  # None: as the model's config says
    prompt_name: str | None = None  # None: the model's default prompt
    dimensions: int | None = None  # keep the first so many, before normalising
    truncate_left: bool = False  # whether truncation keeps the end of an input rather than its start
    max_tokens: int | None = None  # a limit below the model's own


@dataclass(frozen=True)
class Embeddings:
    """The result of an `EmbedRequest`."""

    fingerprint: str
    vectors: NDArray[np.float32]  # [inputs, dim]
    tokens: int
    truncated: int  # how many inputs were cut


@dataclass(frozen=True)
class SparseEmbedRequest(UnaryRequest["SparseEmbeddings"]):
    """A request for SPLADE's weights of each input. Its fields are those of an `EmbedRequest`."""

    kind = "embedder"
    inputs: list[str] | list[list[int]]
    truncate: bool | None = None
    prompt_name: str | None = None
    truncate_left: bool = False
    max_tokens: int | None = None


@dataclass(frozen=True)
class SparseEmbeddings:
    """The result of a `SparseEmbedRequest`."""

    fingerprint: str
    indices: list[NDArray[np.int32]]  # for each input, the ids of the tokens that have a weight
    values: list[NDArray[np.float32]]
    tokens: int
    truncated: int


@dataclass(frozen=True)
class RerankRequest(UnaryRequest["Scores"]):
    """A request for the relevance of each document to a query."""

    kind = "reranker"
    query: str
    documents: list[str]
    truncate: bool | None = None  # None: as the model's config says
    truncate_left: bool = False
    max_tokens: int | None = None  # of a pair; a limit below the model's own
    max_document_tokens: int | None = None  # documents are cut to this, whatever `truncate` says

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(self.query, document) for document in self.documents]


@dataclass(frozen=True)
class Scores:
    """The result of a `RerankRequest`."""

    fingerprint: str
    scores: NDArray[np.float32]  # [documents], after the activation that the checkpoint names
    logits: NDArray[np.float32]  # [documents]
    tokens: int
    truncated: int  # how many pairs were cut

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """The sigmoid of the logits."""
        probabilities: NDArray[np.float64] = np.exp(-np.logaddexp(0, -self.logits.astype(np.float64)))
        return probabilities


@dataclass(frozen=True)
class ClassifyRequest(UnaryRequest["Classification"]):
    """A request for a router's probabilities. The history and the features apply to each of the texts."""

    kind, other_kinds = "router", ("reranker",)
    texts: list[str]
    truncate: bool | None = None  # None: as the model's config says, and for a router not at all
    history: str = ""  # the earlier turns, oldest first, joined by new lines
    features: tuple[float, ...] = ()


@dataclass(frozen=True)
class ClassifyPairsRequest(UnaryRequest["Classification"]):
    """A request for the labels of pairs of texts, as in NLI. Its other fields are a `RerankRequest`'s."""

    kind, other_kinds = "reranker", ("router",)
    pairs: list[tuple[str, str]]
    truncate: bool | None = None
    truncate_left: bool = False
    max_tokens: int | None = None
    max_document_tokens: int | None = None


@dataclass(frozen=True)
class Classification:
    """The result of a `ClassifyRequest` or a `ClassifyPairsRequest`."""

    fingerprint: str
    labels: tuple[str, ...]
    probs: NDArray[np.float32]  # [texts, labels]; a regression model's are its raw outputs
    tokens: int = 0
    truncated: int = 0  # how many texts were cut
    logits: NDArray[np.float32] | None = None  # [texts, labels]; a head that was fitted here has none
    min_confidence: float | None = None  # as calibrated in training
    ignores_history: bool = False  # whether the model was trained without one


@dataclass(frozen=True)
class TrialLoadRequest(UnaryRequest[ModelInfo]):
    """A request to load a pushed router beside the one that is serving, describe it, and drop it."""

    kind = "router"
    folder: str  # in the registry's `state_dir`


EncoderRequest = EmbedRequest | SparseEmbedRequest | RerankRequest | ClassifyRequest | ClassifyPairsRequest
EncoderResult = Embeddings | SparseEmbeddings | Scores | Classification
