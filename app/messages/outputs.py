"""Counts and joins the deltas of a generation, for any protocol's reply."""

import uuid
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from itertools import groupby
from typing import Any

from app.messages.generation import Delta, ToolCallDelta
from app.messages.openai_form import tool_call


def random_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def is_large(*deltas: Delta) -> bool:
    """Whether these have so many logprobs that formatting them must not hold up the event loop."""
    return sum(len(delta.logprobs) + len(delta.prompt_logprobs) for delta in deltas) > 128


@dataclass
class UsageCounter:
    """A response's token counts so far. `cached` is a part of `prompt`, and `reasoning` of `generated`."""

    prompt: int
    cached: int
    generated: int = 0
    reasoning: int = 0

    def add(self, delta: Delta) -> Delta:
        """Count the tokens of a delta, and return the delta."""
        self.cached += delta.cached_tokens
        self.generated += len(delta.token_ids)
        self.reasoning += delta.reasoning_tokens
        if delta.totals:
            self.prompt, self.cached, self.generated, self.reasoning = astuple(delta.totals)
        return delta


def merge_deltas(deltas: list[Delta]) -> Delta:
    """Merge all the deltas of one choice into one."""
    return replace(
        deltas[-1],
        token_ids=[token for delta in deltas for token in delta.token_ids],
        prompt_token_ids=deltas[0].prompt_token_ids,
        prompt_logprobs=deltas[0].prompt_logprobs,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=tuple(call for delta in deltas for call in delta.calls),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
    )


def join_tool_calls(pieces: Iterable[ToolCallDelta]) -> dict[int, dict[str, Any]]:
    """Join the pieces of each tool call, by index. Only a call that begins here gets an id and a name."""
    calls: dict[int, dict[str, Any]] = {}
    for index, group in groupby(pieces, key=lambda piece: piece.index):
        first, *rest = group
        arguments = first.arguments + "".join(piece.arguments for piece in rest)
        if first.name is None:
            calls[index] = {"function": {"arguments": arguments}}
        else:
            calls[index] = tool_call(first.id or random_id("call_"), first.name, arguments)
    return calls
