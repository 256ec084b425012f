"""Chat and text completions as replies: a list of choices, whole or in chunks."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from app.errors import RoundhouseError
from app.gateway.gateway import Generation
from app.http.errors import describe
from app.http.generation.reply import Events, Object, Reply, mint, server_sent_event
from app.http.openai.logprobs import TextLogprobs, chat_logprobs
from app.messages import CallDelta, Delta


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, include_usage: bool) -> None:
        super().__init__(generation)
        self._include_usage = include_usage
        self._choices = range(len(generation.request.prompts) * generation.request.n)
        self._envelope = {
            "id": mint(self.id_prefix),
            "created": int(time.time()),
            "model": generation.request.target.model,
            "system_fingerprint": generation.started.fingerprint or None,
        }

    @abstractmethod
    def content(self, delta: Delta) -> Object: ...

    @abstractmethod
    def logprobs(self, delta: Delta) -> Object: ...

    def whole(self, deltas: list[Delta]) -> Object:
        by_choice = groupby(sorted(deltas, key=lambda delta: delta.choice), key=lambda delta: delta.choice)
        choices = [self._choice(_joined(list(run))) for _, run in by_choice]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def begin(self) -> Events:
        yield from ()

    def advance(self, delta: Delta) -> Events:
        if delta.text or delta.reasoning or delta.calls or delta.logprobs or delta.finish_reason:
            yield self._chunk([self._choice(delta)])

    def end(self) -> Events:
        if self._include_usage:
            yield self._chunk([], self._usage())
        yield b"data: [DONE]\n\n"

    def fail(self, error: RoundhouseError) -> Events:
        yield server_sent_event({"error": describe(error)[1]})

    def _chunk(self, choices: list[Object], usage: Object | None = None) -> bytes:
        chunk = self._envelope | {"object": self.chunk_object, "choices": choices}
        return server_sent_event(chunk | {"usage": usage} if self._include_usage else chunk)

    def _choice(self, delta: Delta) -> Object:
        return {
            "index": delta.choice,
            **self.content(delta),
            "logprobs": None if self.generation.request.logprobs is None else self.logprobs(delta),
            "finish_reason": delta.finish_reason,
        }

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self.usage.prompt,
            "completion_tokens": self.usage.generated,
            "total_tokens": self.usage.prompt + self.usage.generated,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning},
        }


class TextReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, include_usage: bool) -> None:
        super().__init__(generation, include_usage)
        self._logprobs: defaultdict[int, TextLogprobs] = defaultdict(TextLogprobs)

    def content(self, delta: Delta) -> Object:
        return {"text": delta.text}

    def logprobs(self, delta: Delta) -> Object:
        return self._logprobs[delta.choice].columns(delta.logprobs)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def begin(self) -> Events:
        """The choices open in order, because the SDK's stream helper files them as they first appear."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in self._choices:
            yield self._chunk([{"index": index, **opening}])

    def content(self, delta: Delta) -> Object:
        calls = _calls(delta.calls)
        if self.generation.request.stream:
            pieces = [{"index": index, **call} for index, call in calls.items()]
            said = _present(reasoning_content=delta.reasoning, content=delta.text, tool_calls=pieces)
            return {"delta": said or {"content": ""}}
        message = {"role": "assistant", "content": delta.text or (None if calls else "")}
        return {
            "message": message | _present(reasoning_content=delta.reasoning, tool_calls=[*calls.values()])
        }

    def logprobs(self, delta: Delta) -> Object:
        return chat_logprobs(delta.logprobs)


def _joined(deltas: list[Delta]) -> Delta:
    """All that one choice said."""
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=tuple(call for delta in deltas for call in delta.calls),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
    )


def _calls(pieces: Iterable[CallDelta]) -> dict[int, Object]:
    """One entry for each index. It has an id and a name only if the call begins among these pieces."""
    calls: dict[int, Object] = {}
    for index, run in groupby(pieces, key=lambda piece: piece.index):
        first, *rest = run
        function = {"arguments": first.arguments + "".join(piece.arguments for piece in rest)}
        if first.name is None:
            calls[index] = {"function": function}
        else:
            calls[index] = {
                "id": mint("call_"),
                "type": "function",
                "function": {"name": first.name} | function,
            }
    return calls


def _present(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value}
