"""The routes of OpenAI's stored completions, and ours that give them feedback and export them."""

import re
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from app.admin.completions import Completions
from app.errors import InvalidRequest
from app.http.admin.unknown_input import refuse_unknown_input
from app.http.inputs import inject
from app.http.replies import Json
from app.messages.openai_form import openai_message
from app.protocol.conversation import Message
from app.protocol.objects import RequestBody
from app.protocol.openai.messages import ChatAssistantMessage, to_messages
from app.protocol.openai.request import Metadata
from app.registry.captures import CaptureQuery

router = APIRouter(prefix="/v1/chat/completions", tags=["Capture"])
_EXACT_INPUT = [Depends(refuse_unknown_input)]
_METADATA_KEY = re.compile(r"metadata\[(.*)\]")
_MAX_CORRECTION_CHARACTERS = 2**20

CompletionsDep = Annotated[Completions, inject(Completions)]
ModelQuery = Annotated[
    str, Query(max_length=200, description="The name that answered, or that was asked for.")
]
ReviewedQuery = Annotated[bool | None, Query(description="Only those with feedback, or only those without.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
Order = Literal["asc", "desc"]


class MetadataUpdate(RequestBody):
    """The metadata that replaces a stored completion's."""

    metadata: Metadata = Field(default={})


class CompletionFeedback(RequestBody):
    """What a person thinks of an answer. It replaces earlier feedback, which an empty object removes."""

    rating: Literal["good", "bad"] | None = None
    correction: str | ChatAssistantMessage | None = None  # the right answer, which may be tool calls

    def corrected_message(self) -> dict[str, Any] | None:
        if (given := self.correction) is None:
            return None
        message = Message("assistant", [given]) if isinstance(given, str) else to_messages([given])[0]
        if not all(isinstance(part, str) for part in message.parts):
            raise InvalidRequest("A correction is text or tool calls, without images.", "correction")
        written = openai_message(message.to_dict(), {})
        if not (written["content"].strip() or message.calls):
            raise InvalidRequest("The correction is blank. Give an answer, or leave it out.", "correction")
        if len(str(written)) > _MAX_CORRECTION_CHARACTERS:
            raise InvalidRequest(
                f"A correction has at most {_MAX_CORRECTION_CHARACTERS:,} characters.", "correction"
            )
        return written


@router.get("")
async def list_completions(
    request: Request,
    completions: CompletionsDep,
    model: str | None = None,
    reviewed: ReviewedQuery = None,
    after: str | None = None,
    limit: Limit = 20,
    order: Order = "asc",
) -> Json:
    """List the caller's stored completions. `metadata[KEY]=VALUE` filters them too."""
    keys = ((_METADATA_KEY.fullmatch(key), value) for key, value in request.query_params.items())
    metadata = {key[1]: value for key, value in keys if key}
    query = CaptureQuery("completion", name=model or None, reviewed=reviewed, metadata=metadata)
    return _listing(*await completions.page(query, limit, after, order == "asc"))


@router.delete("", dependencies=_EXACT_INPUT)
async def clear_completions(
    completions: CompletionsDep, model: ModelQuery, reviewed: ReviewedQuery = None
) -> Json:
    """Delete the caller's stored completions of one model, with their feedback."""
    deleted = await completions.clear(CaptureQuery("completion", name=model, reviewed=reviewed))
    return Json({"model": model, "deleted": deleted})


@router.get("/export", dependencies=_EXACT_INPUT)
async def export_completions(
    completions: CompletionsDep, model: ModelQuery, reviewed: ReviewedQuery = None
) -> Response:
    """Return the caller's stored completions as JSON Lines, which `eval` and `train-adapter` read."""
    lines = await completions.export(CaptureQuery("completion", name=model, reviewed=reviewed))
    return StreamingResponse(lines, media_type="application/jsonl")


@router.get("/{completion_id}")
async def retrieve_completion(completion_id: str, completions: CompletionsDep) -> Json:
    """Return a stored completion."""
    return Json(await completions.get(completion_id))


@router.post("/{completion_id}", dependencies=_EXACT_INPUT)
async def update_completion(completion_id: str, body: MetadataUpdate, completions: CompletionsDep) -> Json:
    """Replace a stored completion's metadata."""
    return Json(await completions.set_metadata(completion_id, body.metadata))


@router.delete("/{completion_id}")
async def delete_completion(completion_id: str, completions: CompletionsDep) -> Json:
    """Delete a stored completion, with its feedback."""
    deleted = await completions.delete(completion_id)
    return Json({"id": deleted, "object": "chat.completion.deleted", "deleted": True})


@router.get("/{completion_id}/messages")
async def list_completion_messages(
    completion_id: str,
    completions: CompletionsDep,
    after: str | None = None,
    limit: Limit = 20,
    order: Order = "asc",
) -> Json:
    """List the messages that a stored completion answered."""
    messages = (await completions.messages(completion_id))[:: 1 if order == "asc" else -1]
    ids = [None, *(message["id"] for message in messages)]
    if after not in ids:
        raise InvalidRequest("'after' is not the id of one of this completion's messages.", "after")
    start = ids.index(after)
    return _listing(messages[start : start + limit], start + limit < len(messages))


@router.post("/{completion_id}/feedback", dependencies=_EXACT_INPUT)
async def review_completion(
    completion_id: str, body: CompletionFeedback, completions: CompletionsDep
) -> Json:
    """Rate a stored completion, or correct its answer."""
    return Json(await completions.review(completion_id, body.rating, body.corrected_message()))


def _listing(items: list[dict[str, Any]], has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return Json({"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more})
