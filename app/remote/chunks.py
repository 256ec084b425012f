"""Parses the chunks of an OpenAI stream into deltas and token counts."""

from collections.abc import Iterator
from typing import Any

from app.errors import RemoteError
from app.messages import Delta, FinishReason, Logprob, TokenCounts, ToolCallDelta

JsonObject = dict[str, Any]
_FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "tool_calls": "tool_calls"}
_ERROR_STATUS = {"content_filter": 400, "abort": 502, "error": 502}  # by finish reason


def parse_deltas(chunk: JsonObject) -> Iterator[Delta]:
    for choice in chunk.get("choices") or ():
        delta, finish = choice.get("delta") or {}, choice.get("finish_reason")
        if finish in _ERROR_STATUS:
            raise RemoteError(
                f"The other server cut its answer off: {finish}.", None, _ERROR_STATUS[finish], finish
            )
        yield Delta(
            str(choice.get("text") or delta.get("content") or delta.get("refusal") or ""),
            [],
            _FINISH_REASONS.get(finish, "stop") if finish else None,
            int(choice.get("index", 0)),
            reasoning=str(delta.get("reasoning_content") or delta.get("reasoning") or ""),
            calls=tuple(map(_tool_call, delta.get("tool_calls") or ())),
            logprobs=tuple(_logprobs(choice.get("logprobs") or {})),
        )


def parse_usage(usage: JsonObject) -> TokenCounts:
    return TokenCounts(
        prompt=int(usage.get("prompt_tokens") or 0),
        cached=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        generated=int(usage.get("completion_tokens") or 0),
        reasoning=int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
    )


def _tool_call(call: JsonObject) -> ToolCallDelta:
    function = call.get("function") or {}
    return ToolCallDelta(
        int(call.get("index", 0)), function.get("arguments") or "", function.get("name") or None
    )


def _logprobs(logprobs: JsonObject) -> Iterator[Logprob]:
    yield from map(_chat_logprob, logprobs.get("content") or ())
    tokens = logprobs.get("tokens") or ()
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    for token, logprob, top in zip(tokens, logprobs.get("token_logprobs") or (), tops, strict=True):
        others = tuple(Logprob(text.encode(), value) for text, value in (top or {}).items())
        yield Logprob(token.encode(), logprob, others)


def _chat_logprob(entry: JsonObject) -> Logprob:
    top = tuple(map(_chat_logprob, entry.get("top_logprobs") or ()))
    return Logprob(bytes(entry.get("bytes") or entry["token"].encode()), entry["logprob"], top)
