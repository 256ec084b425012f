"""Captures routers' decisions and chats, where the config or a request's `store` asks for that."""

import base64
import json
import mimetypes
import random
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from urllib.parse import urlsplit

from app.config import CaptureConfig, CaptureLimits, unversioned
from app.gateway.routing import RouteDecision
from app.messages import ChatPrompt, ClassifyRequest, Delta, GenerateRequest, ImageInput
from app.messages.openai_form import JsonDict, non_empty, openai_message, openai_tools
from app.messages.outputs import join_tool_calls, merge_deltas, random_id
from app.registry.captures import Capture
from app.registry.context import current_request
from app.registry.view import RegistryView

COMPLETION_PREFIX = "chatcmpl-"
MAX_LOGGED_CHARACTERS = 4000  # more than a router's longest input holds
MAX_CHAT_BYTES = 16 * 2**20  # of a captured chat's messages, with their images


def capture_decision(
    request: ClassifyRequest, text: str, decision: RouteDecision, limits: CaptureLimits
) -> Capture:
    """Return the capture of a router's decision for one of a request's texts."""
    history = request.history[-MAX_LOGGED_CHARACTERS:]
    given = {"text": text[:MAX_LOGGED_CHARACTERS], "history": history, "features": request.features}
    decided = {
        "label": decision.label or "",
        "confidence": decision.confidence,
        "model": decision.route.model if decision.route else None,
        "fell_back": not decision.confident,
    }
    origin = request.target.model, current_request().caller.id, int(time.time())
    return Capture(random_id("dec_"), "decision", *origin, _json(given), _json(decided), limits)


class ChatCapture:
    """Collects one chat's answer as it passes. Only an answer that reaches its end is kept."""

    def __init__(self, request: GenerateRequest, prompt: str, limits: CaptureLimits) -> None:
        now = time.time_ns()
        self.id, self.created = f"{COMPLETION_PREFIX}{now:016x}{secrets.token_hex(8)}", now // 10**9
        self._name, self._n, self._metadata = request.target.model, request.n, request.metadata
        self._prompt, self._limits, self._context = prompt, limits, current_request()

    @classmethod
    def begin(cls, request: GenerateRequest, view: RegistryView) -> "ChatCapture | None":
        """Return the capture of a request that a model has begun to answer, or None if it is to have none."""
        chat, name = request.prompt, request.target.model
        settings = view.capture_settings(name)
        is_asked_for = request.store and view.config.store_completions
        if not (
            isinstance(chat, ChatPrompt) and (is_asked_for or (settings and random.random() < settings.rate))
        ):
            return None
        prompted = view.with_system_prompt(name, chat)
        images = {marker: _inline(image) for marker, image in chat.images.items()}
        prompt = _json(
            non_empty(
                system=prompted is not chat and prompted.messages[0]["content"],
                messages=[openai_message(message, images) for message in chat.messages],
                tools=openai_tools(chat.tools),
                chat_template_kwargs=chat.template_kwargs,
                reasoning_effort=chat.reasoning_effort,
                continue_final_message=chat.continue_final_message,
            )
        )
        limits = settings or CaptureConfig()
        if len(prompt.encode()) > min(MAX_CHAT_BYTES, limits.max_mib * 2**20):
            return None
        return cls(request, prompt, limits)

    async def collect(
        self, deltas: AsyncIterator[Delta], keep: Callable[[Capture], None]
    ) -> AsyncIterator[Delta]:
        """Pass the deltas on, and `keep` the capture at the last. Tool calls get their ids here."""
        choices, unfinished = defaultdict[int, list[Delta]](list), self._n
        async for delta in deltas:
            if delta.calls:
                calls = (replace(call, id=random_id("call_")) for call in delta.calls)
                delta = replace(delta, calls=tuple(calls))
            # A stream's logprobs are many times its text, and would otherwise be freed once they are sent.
            choices[delta.choice].append(replace(delta, logprobs=()) if delta.logprobs else delta)
            unfinished -= bool(delta.finish_reason)
            if delta.finish_reason and not unfinished:
                keep(self._finish([_choice(merge_deltas(choices[index])) for index in sorted(choices)]))
            yield delta

    def _finish(self, choices: list[JsonDict]) -> Capture:
        context, name = self._context, unversioned(self._name)
        record, usage = context.record, context.record.usage
        counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        answer = {
            "model": self._name,
            "version": record.version,
            "system_fingerprint": record.fingerprint,
            "request_id": context.id,
            "choices": choices,
            "usage": counts | {"total_tokens": sum(counts.values())},
        }
        names = [
            record.route[0],
            self._name,
            *([] if record.version is None else [f"{name}@{record.version}"]),
        ]
        tags = _json({"names": names, "metadata": self._metadata})
        origin = name, context.caller.id, self.created
        return Capture(self.id, "completion", *origin, self._prompt, _json(answer), self._limits, tags)


def _inline(image: ImageInput) -> ImageInput:
    """Return a fetched image as a `data:` URL, because its address may expire and training fetches none."""
    if image.fetched is None:
        return image
    media_type = mimetypes.guess_type(urlsplit(image.url).path)[0] or "application/octet-stream"
    return ImageInput(f"data:{media_type};base64,{base64.b64encode(image.fetched).decode()}", image.detail)


def _choice(delta: Delta) -> JsonDict:
    calls = list(join_tool_calls(delta.calls).values())
    message = {"role": "assistant", "content": delta.text or (None if calls else "")}
    extras = non_empty(reasoning_content=delta.reasoning, tool_calls=calls)
    return {"index": delta.choice, "message": message | extras, "finish_reason": delta.finish_reason}


def _json(value: JsonDict) -> str:
    """Return JSON that can be saved, although a remote model's answer may hold half of a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace").decode()
