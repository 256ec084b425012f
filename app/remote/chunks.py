"""From another server's streamed chunks to our deltas."""

from collections.abc import Iterator
from typing import Any

from app.errors import RemoteError
from app.messages import CallDelta, Delta, FinishReason, Logprob, Totals

Json = dict[str, Any]
_FINISHES: dict[str, FinishReason] = {"length": "length", "tool_calls": "tool_calls"}
_CUT_OFF = {"content_filter": 400, "abort": 502, "error": 502}


def deltas(chunk: Json) -> Iterator[Delta]:
    for choice in chunk.get("choices") or ():
        said, finish = choice.get("delta") or {}, choice.get("finish_reason")
        if finish in _CUT_OFF:
            raise RemoteError(
                f"The other server cut its answer off: {finish}.", None, _CUT_OFF[finish], finish
            )
        yield Delta(
            str(choice.get("text") or said.get("content") or said.get("refusal") or ""),
            [],
            _FINISHES.get(finish, "stop") if finish else None,
            int(choice.get("index", 0)),
            reasoning=str(said.get("reasoning_content") or said.get("reasoning") or ""),
            calls=tuple(map(_call, said.get("tool_calls") or ())),
            logprobs=tuple(_logprobs(choice.get("logprobs") or {})),
        )


def totals(usage: Json) -> Totals:
    return Totals(
        prompt=int(usage.get("prompt_tokens") or 0),
        cached=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        generated=int(usage.get("completion_tokens") or 0),
        reasoning=int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
    )


def _call(piece: Json) -> CallDelta:
    function = piece.get("function") or {}
    return CallDelta(
        int(piece.get("index", 0)), function.get("arguments") or "", function.get("name") or None
    )


def _logprobs(given: Json) -> Iterator[Logprob]:
    yield from map(_chat_logprob, given.get("content") or ())
    tokens = given.get("tokens") or ()
    tops = given.get("top_logprobs") or [None] * len(tokens)
    for token, logprob, top in zip(tokens, given.get("token_logprobs") or (), tops, strict=True):
        others = tuple(Logprob(text.encode(), value) for text, value in (top or {}).items())
        yield Logprob(token.encode(), logprob, others)


def _chat_logprob(entry: Json) -> Logprob:
    top = tuple(map(_chat_logprob, entry.get("top_logprobs") or ()))
    return Logprob(bytes(entry.get("bytes") or entry["token"].encode()), entry["logprob"], top)
