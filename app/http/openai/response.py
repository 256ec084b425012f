"""Writes chat completions and text completions, whole or in chunks."""

import asyncio
from abc import abstractmethod
from collections import defaultdict
from itertools import groupby

from app.errors import RoundhouseError
from app.gateway.capture import COMPLETION_PREFIX
from app.gateway.gateway import Generation
from app.http.errors import describe
from app.http.generation.response import (
    Events,
    JsonDict,
    ResponseWriter,
    server_sent_event,
    without_reasoning,
)
from app.messages import Delta
from app.messages.openai_form import non_empty
from app.messages.outputs import is_large, join_tool_calls, merge_deltas
from app.protocol.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from app.protocol.openai.request import BaseCompletionRequest, ChatCompletionRequest, CompletionRequest


class BaseCompletionWriter(ResponseWriter):
    """A writer for responses that hold a list of choices."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, generation: Generation, body: BaseCompletionRequest) -> None:
        super().__init__(generation)
        self._include_usage = body.stream_options.include_usage
        self._continuous_usage = self._include_usage and body.stream_options.continuous_usage_stats
        self._tokens_as_ids = body.return_tokens_as_token_ids
        self._choice_indexes = range(len(generation.request.prompts) * generation.request.n)
        self._common_fields = {
            "id": self.id_prefix + self.id_suffix,
            "created": self.created,
            "model": generation.request.target.model,
            "system_fingerprint": generation.started.fingerprint or None,
        }

    @abstractmethod
    def content(self, delta: Delta) -> JsonDict:
        """Return the fields of a choice that carry its output."""

    @abstractmethod
    def logprobs(self, delta: Delta) -> JsonDict:
        """Return the `logprobs` object of a choice."""

    async def full_response(self, deltas: list[Delta]) -> JsonDict:
        return await asyncio.to_thread(self._join, deltas) if is_large(*deltas) else self._join(deltas)

    def _join(self, deltas: list[Delta]) -> JsonDict:
        by_choice = groupby(sorted(deltas, key=lambda delta: delta.choice), key=lambda delta: delta.choice)
        merged = [merge_deltas(list(group)) for _, group in by_choice]
        return self._envelope(self.response_object, merged) | {"usage": self._usage()}

    def on_start(self) -> Events:
        yield from ()

    def on_delta(self, delta: Delta) -> Events:
        has_output = delta.text or delta.reasoning or delta.calls or delta.logprobs or delta.finish_reason
        if has_output or delta.prompt_logprobs or self.generation.request.return_token_ids:
            yield self._chunk(self._envelope(self.chunk_object, [delta]))

    def on_end(self) -> Events:
        if self._include_usage:
            yield self._chunk(self._envelope(self.chunk_object, []), is_last=True)
        yield b"data: [DONE]\n\n"

    def on_error(self, error: RoundhouseError) -> Events:
        yield server_sent_event({"error": describe(error)[1]})

    def _envelope(self, object_type: str, deltas: list[Delta]) -> JsonDict:
        return self._common_fields | {"object": object_type, "choices": list(map(self._choice, deltas))}

    def _chunk(self, chunk: JsonDict, is_last: bool = False) -> bytes:
        usage = self._usage() if is_last or self._continuous_usage else None
        return server_sent_event(chunk | {"usage": usage} if self._include_usage else chunk)

    def _choice(self, delta: Delta) -> JsonDict:
        stop_reason = delta.stop_token if delta.stop_string is None else delta.stop_string
        vllm_fields: JsonDict = {} if stop_reason is None else {"stop_reason": stop_reason}
        if self.generation.request.return_token_ids:
            vllm_fields["token_ids"] = delta.token_ids
        return {
            "index": delta.choice,
            **self.content(delta),
            "logprobs": None if self.generation.request.logprobs is None else self.logprobs(delta),
            "finish_reason": delta.finish_reason,
        } | vllm_fields

    def _usage(self) -> JsonDict:
        return {
            "prompt_tokens": self.usage.prompt,
            "completion_tokens": self.usage.generated,
            "total_tokens": self.usage.prompt + self.usage.generated,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning},
        }


class CompletionWriter(BaseCompletionWriter):
    """Writes a text completion."""

    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(generation, body)
        self._logprobs: defaultdict[int, CompletionLogprobs] = defaultdict(CompletionLogprobs)

    def content(self, delta: Delta) -> JsonDict:
        return {"text": delta.text} | _prompt_fields(delta)

    def logprobs(self, delta: Delta) -> JsonDict:
        return self._logprobs[delta.choice].format(delta.logprobs, self._tokens_as_ids)


class ChatCompletionWriter(BaseCompletionWriter):
    """Writes a chat completion."""

    id_prefix = COMPLETION_PREFIX
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatCompletionRequest) -> None:
        super().__init__(generation if body.shows_reasoning else without_reasoning(generation), body)
        self._uses_functions = body.uses_functions

    def on_start(self) -> Events:
        """Open the choices in index order, because the SDK's stream helper stores them as they appear."""
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in self._choice_indexes:
            yield self._chunk(
                self._envelope(self.chunk_object, []) | {"choices": [{"index": index, **first}]}
            )

    def content(self, delta: Delta) -> JsonDict:
        calls = join_tool_calls(delta.calls)
        is_stream = self.generation.request.stream
        if self._uses_functions:
            call_fields = non_empty(function_call=calls.get(0, {}).get("function"))
        else:
            listed = [{"index": index, **call} if is_stream else call for index, call in calls.items()]
            call_fields = non_empty(tool_calls=listed)
        if is_stream:
            fields = non_empty(reasoning_content=delta.reasoning, content=delta.text) | call_fields
            return {"delta": fields or {"content": ""}}
        message: JsonDict = {"role": "assistant", "content": delta.text or (None if calls else "")}
        return {"message": message | non_empty(reasoning_content=delta.reasoning) | call_fields}

    def logprobs(self, delta: Delta) -> JsonDict:
        return chat_logprobs(delta.logprobs, self._tokens_as_ids)

    def _envelope(self, object_type: str, deltas: list[Delta]) -> JsonDict:
        """Add the fields about the prompt, which a chat has once and not in each choice."""
        return super()._envelope(object_type, deltas) | (_prompt_fields(deltas[0]) if deltas else {})

    def _choice(self, delta: Delta) -> JsonDict:
        is_function_call = self._uses_functions and delta.finish_reason == "tool_calls"
        return super()._choice(delta) | ({"finish_reason": "function_call"} if is_function_call else {})


def _prompt_fields(delta: Delta) -> JsonDict:
    return non_empty(
        prompt_token_ids=delta.prompt_token_ids, prompt_logprobs=prompt_logprobs(delta.prompt_logprobs)
    )
