"""Formats log probabilities for chat completions and for text completions."""

import codecs
from collections.abc import Sequence
from typing import Any

from app.messages import Logprob

MIN_LOGPROB = -9999.0  # JSON has no infinity


def chat_logprobs(entries: Sequence[Logprob], as_ids: bool = False) -> dict[str, Any]:
    """Return the `logprobs` object of a chat completion's choice. `as_ids` names each token by its id."""

    def describe(entry: Logprob) -> dict[str, Any]:
        token = _token_name(entry, as_ids)
        return {"token": token, "bytes": list(entry.token), "logprob": _clamp(entry.logprob)}

    content = [describe(entry) | {"top_logprobs": list(map(describe, entry.top))} for entry in entries]
    return {"content": content, "refusal": None}


def prompt_logprobs(entries: Sequence[Logprob]) -> list[dict[int, Any] | None]:
    """Return vLLM's `prompt_logprobs`: for each position, its token and the likeliest ones, by their ids."""

    def describe(entry: Logprob) -> dict[str, Any]:
        return {
            "logprob": _clamp(entry.logprob),
            "rank": entry.rank,
            "decoded_token": _token_text(entry.token),
        }

    return [
        None if entry.logprob is None else {each.token_id: describe(each) for each in (entry, *entry.top)}
        for entry in entries
    ]


class CompletionLogprobs:
    """Formats the `logprobs` of one text completion choice. Text offsets continue across chunks."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_characters = 0

    def format(self, entries: Sequence[Logprob], as_ids: bool = False) -> dict[str, Any]:
        entries = list(entries)  # packed ones are unpacked once
        return {
            "tokens": [_token_name(entry, as_ids) for entry in entries],
            "token_logprobs": [_clamp(entry.logprob) for entry in entries],
            "top_logprobs": [_top_logprobs(entry, as_ids) for entry in entries],
            "text_offset": [self._next_offset(entry.token) for entry in entries],
        }

    def _next_offset(self, token: bytes) -> int:
        offset = self._num_characters
        self._num_characters += len(self._decoder.decode(token))
        return offset


def _top_logprobs(entry: Logprob, as_ids: bool) -> dict[str, float | None] | None:
    """Return the most likely tokens, and the sampled one even if it is not among them."""
    if entry.logprob is None:
        return None
    alternatives: dict[str, float | None] = {}
    for option in (*entry.top, entry):  # of two tokens with the same text, keep the more likely
        alternatives.setdefault(_token_name(option, as_ids), _clamp(option.logprob))
    return alternatives


def _token_name(entry: Logprob, as_ids: bool) -> str:
    return f"token_id:{entry.token_id}" if as_ids else _token_text(entry.token)


def _token_text(token: bytes) -> str:
    """Return a token as text, or as escaped bytes if it is not valid UTF-8 by itself."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _clamp(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > MIN_LOGPROB else MIN_LOGPROB
