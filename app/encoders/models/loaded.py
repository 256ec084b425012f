"""Loaded embedding and reranking models, which look the same on every runtime."""

from collections.abc import Callable
from dataclasses import dataclass

from app.encoders.micro_batches import FloatArray
from app.encoders.models.prompts import EmbeddingPrompt, PoolingParams, PromptsByName
from app.encoders.models.tokenizer import EncoderTokenizer, PairTokenizer, TokenizedPair
from app.messages import ModelInfo


@dataclass(frozen=True)
class EmbedderModel:
    """An embedder's model, ready to serve."""

    info: ModelInfo
    prompts: PromptsByName
    tokenizers: dict[EmbeddingPrompt, EncoderTokenizer]
    run: Callable[[list[list[int]], PoolingParams], FloatArray]


@dataclass(frozen=True)
class RerankerModel:
    """A reranker's model, ready to serve."""

    info: ModelInfo
    tokenizer: PairTokenizer
    run: Callable[[list[TokenizedPair]], FloatArray]  # returns [pairs, 2]: each score, and its logit
