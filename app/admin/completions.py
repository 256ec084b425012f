"""Reads stored completions, takes feedback on them, and exports them as training examples."""

from collections.abc import AsyncIterator
from dataclasses import replace

from app.admin.captures import CaptureService
from app.admin.service import Reply
from app.config import CaptureConfig
from app.errors import ModelNotFound
from app.gateway.capture import COMPLETION_PREFIX
from app.registry.captures import CaptureQuery, StoredCapture
from app.registry.context import current_request

_PREVIEW_CHARACTERS = 2000


class Completions(CaptureService):
    """A caller reaches only its own completions, and the admin all."""

    kind = "completion"

    async def page(
        self, query: CaptureQuery, limit: int, after: str | None, oldest_first: bool
    ) -> tuple[list[Reply], bool]:
        page, has_more = await (await self._store()).page(self._own(query), limit, after, oldest_first)
        return list(map(_describe, page)), has_more

    async def get(self, completion_id: str) -> Reply:
        return _describe(await self._find(completion_id))

    async def messages(self, completion_id: str) -> list[Reply]:
        """Return the messages that a completion answered, in the form of OpenAI's list of them."""
        capture = await self._find(completion_id)
        return [
            message
            | {"id": f"{capture.id}-{index}", "content": _text_of(message)}
            | {"content_parts": message["content"] if isinstance(message["content"], list) else None}
            for index, message in enumerate(capture.input["messages"])
        ]

    async def set_metadata(self, completion_id: str, metadata: Reply) -> Reply:
        capture = await self._find(completion_id)
        await self._registry.storage.captures.set_metadata(capture.id, metadata)
        return _describe(capture) | {"metadata": metadata}

    async def review(self, completion_id: str, rating: str | None, correction: Reply | None) -> Reply:
        """Replace a completion's feedback, which is about its first choice. Giving none removes it."""
        capture = await self._find(completion_id)
        feedback = {"rating": rating, "correction": correction} if rating or correction else None
        await self._set_feedback(
            capture, feedback, self._view.capture_settings(capture.name) or CaptureConfig()
        )
        return _describe(capture._replace(feedback=feedback))

    async def delete(self, completion_id: str) -> str:
        capture = await self._find(completion_id)
        await self._registry.storage.captures.delete(CaptureQuery(self.kind, id=capture.id))
        return capture.id

    async def clear(self, query: CaptureQuery) -> int:
        return await self._clear(self._own(query))

    async def export(self, query: CaptureQuery) -> AsyncIterator[bytes]:
        """Return the completions that can be learnt from, as JSON Lines."""
        name = query.name
        if name and not self._view.is_servable(name) and not (await self.page(query, 1, None, False))[0]:
            raise ModelNotFound(f"There is no model {name[:200]!r}, and no completion of one.", "model")
        return await self._export(self._own(query), _example)

    async def _find(self, capture_id: str) -> StoredCapture:
        """Take the id of a Responses or a Messages reply too, which differs only in its prefix."""
        for prefix in ("resp_", "msg_"):
            capture_id = capture_id.replace(prefix, COMPLETION_PREFIX, 1)
        return await super()._find(capture_id)

    @staticmethod
    def _own(query: CaptureQuery) -> CaptureQuery:
        return replace(query, owner=current_request().caller.visible_owner)


def _describe(capture: StoredCapture) -> Reply:
    """Return OpenAI's object for a completion, with its feedback and the start of its last question."""
    asked = [message for message in capture.input["messages"] if message["role"] == "user"]
    return {"id": capture.id, "object": "chat.completion", "created": capture.created, **capture.output} | {
        "metadata": capture.tags["metadata"],
        "preview": _text_of(asked[-1])[:_PREVIEW_CHARACTERS] if asked else "",
        "feedback": capture.feedback,
    }


def _text_of(message: Reply) -> str:
    if isinstance(content := message["content"], str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def _example(capture: StoredCapture) -> Reply | None:
    """Return a chat that ends with the corrected or the given answer, or None if that would teach a fault."""
    chat, feedback, first = capture.input, capture.feedback or {}, capture.output["choices"][0]
    messages = list(chat["messages"])
    begun = _text_of(messages.pop()) if chat.get("continue_final_message") else ""
    if not (answer := feedback.get("correction")):
        is_cut_off = first["finish_reason"] == "length" and feedback.get("rating") != "good"
        answer = first["message"] | (
            {"content": begun + (first["message"]["content"] or "")} if begun else {}
        )
        if (
            is_cut_off
            or feedback.get("rating") == "bad"
            or not (answer["content"] or answer.get("tool_calls"))
        ):
            return None
    if not any(message["role"] == "user" for message in messages):
        return None
    system = [{"role": "system", "content": chat["system"]}] if "system" in chat else []
    options = {key: chat[key] for key in ("tools", "chat_template_kwargs", "reasoning_effort") if key in chat}
    # An earlier answer is only context. It has a row of its own, in which it may be corrected or left out.
    messages = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
    return {"messages": [*system, *messages, answer]} | options
