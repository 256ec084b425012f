"""The routes of OpenAI's Responses API."""

from functools import partial

from fastapi import APIRouter, Response

from app.http.inputs import ExitStackDep, FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.http.responses.history import HistoryDep
from app.http.responses.request import ResponsesRequest
from app.http.responses.response import ResponsesWriter
from app.protocol.ignored import ignore

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses")
async def create_response(
    body: ResponsesRequest,
    gateway: GatewayDep,
    history: HistoryDep,
    stack: ExitStackDep,
    pinned: FingerprintHeader = None,
) -> Response:
    """Generate a model response, and store it unless `store` is false."""
    if body.store and not history.enabled:
        ignore("store", "`response_store` is off")
    conversation = await history.conversation(body)
    generation = await stack.enter_async_context(gateway.generate(body.to_request(conversation, pinned)))
    save = partial(history.save, conversation) if history.enabled and body.store is not False else None
    return await ResponsesWriter(generation, body, save).respond()


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, history: HistoryDep) -> Response:
    """Return a stored response."""
    return Response((await history.get(response_id)).response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, history: HistoryDep) -> Json:
    """Delete a stored response."""
    await history.delete(response_id)
    return Json({"id": response_id, "object": "response.deleted", "deleted": True})
