"""What a router decides on: a turn, its history and its features, as tokens and then as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import RouterConfig
from app.encoders.examples import Example
from app.encoders.models.encoder import Encoder
from app.encoders.models.tokens import (
    MAX_CHARACTERS_PER_TOKEN,
    InputTokenizer,
    private_copy,
    refuse_surrogates,
)
from app.encoders.passes import Ids, Rows, Vectors, pad


class Context(NamedTuple):
    """What a router takes beside the text."""

    history: bool = False
    default_features: tuple[float, ...] = ()  # one for each feature

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Context":
        given = [example.features for example in sorted(set(examples)) if example.features]
        means = np.mean(given, axis=0).tolist() if given else []
        return cls(any(example.history for example in examples), tuple(means))

    @property
    def rows(self) -> int:
        return 2 if self.history else 1


class Turn(NamedTuple):
    rows: Rows  # the text's tokens, then the history's if the router uses it
    features: tuple[float, ...]

    @property
    def length(self) -> int:
        return max(map(len, self.rows))


class Batch(NamedTuple):
    ids: Ids  # [turns * rows, width], each turn's rows together
    mask: Ids
    features: Vectors  # [turns, features]


class TurnTokenizer:
    """Safe to share between threads. A long text keeps its start and its end, and a history its end."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, context: Context, prompt: str = ""
    ) -> None:
        self.context = context
        self.max_length = max_length
        self._pad_id: int = tokenizer.pad_token_id or 0
        self._prompt = prompt
        self._texts = InputTokenizer(tokenizer, max_length, prompt, keep_end=True)
        self._histories = private_copy(tokenizer)
        # Special tokens and the prompt open every row, up to where two texts first differ.
        a, b = (self._histories.encode(prompt + letter).ids for letter in "ab")
        self._opening = next((place for place, token in enumerate(a) if token != b[place]), 0)

    def encode(
        self, texts: list[str], history: str, features: tuple[float, ...], truncate: bool
    ) -> list[Turn]:
        earlier = [self._recent(history)] if self.context.history else []
        features = features or self.context.default_features
        return [Turn([text.ids, *earlier], features) for text in self._texts.encode(texts, truncate)]

    def encode_examples(self, examples: Sequence[Example]) -> list[Turn]:
        return [self.encode([e.text], e.history, e.features, truncate=True)[0] for e in examples]

    def batch(self, turns: Sequence[Turn], width: int) -> Batch:
        ids, mask = pad([row for turn in turns for row in turn.rows], width, self._pad_id)
        return Batch(ids, mask, stack_features(turns))

    def _recent(self, history: str) -> list[int]:
        history = history[-self.max_length * MAX_CHARACTERS_PER_TOKEN :]
        refuse_surrogates(history, "The history", "history")
        [encoding] = self._histories.encode_batch_fast([self._prompt + history])
        ids: list[int] = encoding.ids
        excess = max(0, len(ids) - self.max_length)
        # With no special tokens, an empty history would be a row that attends to nothing.
        return ids[: self._opening] + ids[self._opening + excess :] or [self._pad_id]


def tokenizer_for(encoder: Encoder, config: RouterConfig, context: Context) -> TurnTokenizer:
    return TurnTokenizer(
        encoder.tokenizer, min(encoder.max_length, max(config.buckets)), context, encoder.prompt
    )


def stack_features(turns: Sequence[Turn]) -> Vectors:
    return np.array([turn.features for turn in turns], np.float32)
