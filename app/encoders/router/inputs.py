"""A router's inputs: a text, the conversation's history and numeric features, as tokens and as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from app.config import RouterConfig
from app.encoders.micro_batches import FloatArray, IntArray, pad
from app.encoders.models.tokenizer import (
    MAX_CHARACTERS_PER_TOKEN,
    EncoderTokenizer,
    check_unicode,
    copy_backend,
)
from app.encoders.router.examples import LabelledText

if TYPE_CHECKING:
    from app.encoders.models.encoder import Encoder


class RouterInputSpec(NamedTuple):
    """The inputs that a router takes beside the text."""

    uses_history: bool = False
    default_features: tuple[float, ...] = ()  # one for each feature

    @classmethod
    def from_examples(cls, examples: Sequence[LabelledText]) -> Self:
        features = [example.features for example in sorted(set(examples)) if example.features]
        means = np.mean(features, axis=0).tolist() if features else []
        return cls(any(example.history for example in examples), tuple(means))

    @property
    def num_sequences(self) -> int:
        """The number of token sequences in each input."""
        return 2 if self.uses_history else 1


@dataclass(frozen=True)
class RouterInput:
    """One tokenized text to classify, with its history and features. Its length is its longest sequence's."""

    sequences: list[list[int]]  # the text's token ids, then the history's if the router uses it
    features: tuple[float, ...]
    truncated: bool = False  # whether the text was cut

    def __len__(self) -> int:
        return max(map(len, self.sequences))


class RouterBatch(NamedTuple):
    """A padded batch of router inputs. Its field names are the input names of the cached ONNX graphs."""

    ids: IntArray  # [batch_size * num_sequences, length], with each input's sequences adjacent
    mask: IntArray
    features: FloatArray  # [batch_size, features]

    @property
    def shape(self) -> tuple[int, int]:
        """The batch size and the padded length."""
        return len(self.features), self.ids.shape[1]


class RouterTokenizer:
    """A thread-safe tokenizer for router inputs. Truncation cuts a text's middle, and a history's start."""

    def __init__(
        self, backend: Tokenizer, pad_id: int | None, max_length: int, spec: RouterInputSpec, prompt: str = ""
    ) -> None:
        self.spec = spec
        self.max_length = max_length
        self._pad_id: int = pad_id or 0
        self._prompt = prompt
        self._text_tokenizer = EncoderTokenizer(backend, max_length, prompt, keep_end=True)
        self._history_tokenizer = self._text_tokenizer.backend
        # Special tokens and the prompt start every sequence, up to where two texts first differ.
        a, b = (self._history_tokenizer.encode(prompt + letter).ids for letter in "ab")
        self._prefix_length = next((index for index, token in enumerate(a) if token != b[index]), 0)

    @classmethod
    def for_encoder(cls, encoder: "Encoder", config: RouterConfig, spec: RouterInputSpec) -> Self:
        max_length = min(encoder.max_length, max(config.buckets))
        return cls(copy_backend(encoder.tokenizer), encoder.pad_id, max_length, spec, encoder.prompt)

    def encode(
        self, texts: list[str], history: str, features: tuple[float, ...], truncate: bool
    ) -> list[RouterInput]:
        """Return an input for each text. They all share the history and the features."""
        history_ids = [self._encode_history(history)] if self.spec.uses_history else []
        features = features or self.spec.default_features
        tokenized = self._text_tokenizer.encode(texts, truncate)
        return [RouterInput([text.ids, *history_ids], features, text.truncated) for text in tokenized]

    def collate(self, inputs: Sequence[RouterInput], length: int | None = None) -> RouterBatch:
        """Pad the inputs to `length`, or else to the longest."""
        ids, mask = pad([ids for item in inputs for ids in item.sequences], self._pad_id, length)
        return RouterBatch(ids, mask, stack_features(inputs))

    def _encode_history(self, history: str) -> list[int]:
        history = history[-self.max_length * MAX_CHARACTERS_PER_TOKEN :]
        check_unicode(history, "The history", "history")
        [encoding] = self._history_tokenizer.encode_batch_fast([self._prompt + history])
        ids: list[int] = encoding.ids
        excess = max(0, len(ids) - self.max_length)
        # With no special tokens, an empty history would be a sequence that attends to nothing.
        return ids[: self._prefix_length] + ids[self._prefix_length + excess :] or [self._pad_id]


def stack_features(inputs: Sequence[RouterInput]) -> FloatArray:
    return np.array([item.features for item in inputs], np.float32)
