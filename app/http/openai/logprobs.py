"""Log probabilities in the two shapes that OpenAI gives them."""

import codecs
from collections.abc import Sequence
from typing import Any

from app.messages import Logprob

FLOOR = -9999.0  # JSON has no infinity


def chat_logprobs(entries: Sequence[Logprob]) -> dict[str, Any]:
    content = [_described(entry) | {"top_logprobs": list(map(_described, entry.top))} for entry in entries]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The columns of one choice of a text completion. Offsets run on from one chunk to the next."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def columns(self, entries: Sequence[Logprob]) -> dict[str, Any]:
        return {
            "tokens": [_spelt(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [_alternatives(entry) for entry in entries],
            "text_offset": [self._place(entry.token) for entry in entries],
        }

    def _place(self, token: bytes) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(token))
        return offset


def _described(entry: Logprob) -> dict[str, Any]:
    return {"token": _spelt(entry.token), "bytes": list(entry.token), "logprob": _finite(entry.logprob)}


def _alternatives(entry: Logprob) -> dict[str, float | None] | None:
    """The likeliest tokens, and the chosen one even if it is not among them."""
    if entry.logprob is None:
        return None
    alternatives: dict[str, float | None] = {}
    for option in (*entry.top, entry):  # where two tokens are spelt alike, the likelier is shown
        alternatives.setdefault(_spelt(option.token), _finite(option.logprob))
    return alternatives


def _spelt(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > FLOOR else FLOOR
