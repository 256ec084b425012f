"""OpenAI's Responses API, without stored state."""

from fastapi import APIRouter, Response

from app.http.inputs import Fingerprint, GatewayDep, Lifetime
from app.http.responses.body import ResponsesBody
from app.http.responses.reply import ResponsesReply

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses")
async def create_response(
    body: ResponsesBody, gateway: GatewayDep, lifetime: Lifetime, pinned: Fingerprint = None
) -> Response:
    generation = await lifetime.enter_async_context(gateway.generate(body.request(pinned)))
    return await ResponsesReply(generation, body.settings()).respond()
