"""A query with each of its documents, as token ids that fit a cross-encoder."""

from dataclasses import dataclass
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from app.encoders.batcher import Input
from app.encoders.models.tokens import MAX_CHARACTERS_PER_TOKEN, Tokens, private_copy, refuse_surrogates
from app.errors import ContextLengthExceeded, LoadError


@dataclass(frozen=True)
class Pair(Input):
    types: list[int]  # for each token, which of the two texts the model is told it belongs to


class PairTokenizer:
    """Safe to share between threads. The query is tokenised once, however many documents there are."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, prompt: str = "") -> None:
        self._tokenizer = private_copy(tokenizer)
        self._max_length = max_length
        self._prompt = prompt

        # (text, id, type) for each part of a pair: text is 0 (query), 1 (document) or None (special token).
        sample = self._tokenizer.encode("a", "b")
        self._layout: list[tuple[int | None, int, int]] = []
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        for text, run in groupby(tokens, key=lambda token: token[0]):
            parts = list(run)
            self._layout += parts if text is None else parts[:1]

        self._room: int = max_length - sample.sequence_ids.count(None)
        if self._room < 2:
            raise LoadError(f"A limit of {max_length} tokens leaves no room for a query and a document.")

    def encode(self, query: str, documents: list[str], truncate: bool) -> list[Pair]:
        first = self._text(self._prompt + query, "The query", "query", truncate)
        pairs = []
        for index, document in enumerate(documents):
            second = self._text(document, f"Document {index}", "documents", truncate)
            excess = len(first.ids) + len(second.ids) - self._room
            if excess > 0 and not truncate:
                size = f"The query and document {index} have {self._max_length + excess} tokens together"
                raise self._too_long(size, "query" if len(first.ids) > self._room else "documents")
            cut = excess > 0 or first.truncated or second.truncated
            pairs.append(self._join(_longest_first(first.ids, second.ids, self._room), cut))
        return pairs

    def _text(self, text: str, subject: str, param: str, truncate: bool) -> Tokens:
        window = self._max_length * MAX_CHARACTERS_PER_TOKEN
        if len(text) > window and not truncate:
            raise self._too_long(f"{subject} has {len(text)} characters", param)
        refuse_surrogates(text[:window], subject, param)
        [encoding] = self._tokenizer.encode_batch_fast([text[:window]], add_special_tokens=False)
        return Tokens(encoding.ids, truncated=len(text) > window)

    def _join(self, texts: tuple[list[int], list[int]], truncated: bool) -> Pair:
        ids: list[int] = []
        types: list[int] = []
        for text, special, token_type in self._layout:
            part = [special] if text is None else texts[text]
            ids += part
            types += [token_type] * len(part)
        return Pair(ids, truncated, types)

    def _too_long(self, size: str, param: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"{size}, and this model takes at most {self._max_length} tokens.", param
        )


def _longest_first(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one gets the rest."""
    shorter = min(len(query), len(document), room // 2)
    if len(query) > len(document):
        return query[: room - shorter], document[:shorter]
    return query[:shorter], document[: room - shorter]
