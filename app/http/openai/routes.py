"""OpenAI's chat and text completions."""

from fastapi import APIRouter, Response

from app.http.inputs import Fingerprint, GatewayDep, Lifetime
from app.http.openai.bodies import ChatBody, CompletionBody
from app.http.openai.replies import ChatReply, TextReply

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions")
async def chat(
    body: ChatBody, gateway: GatewayDep, lifetime: Lifetime, pinned: Fingerprint = None
) -> Response:
    generation = await lifetime.enter_async_context(gateway.generate(body.request(pinned)))
    return await ChatReply(generation, body.stream_options.include_usage).respond()


@router.post("/v1/completions")
async def complete(
    body: CompletionBody, gateway: GatewayDep, lifetime: Lifetime, pinned: Fingerprint = None
) -> Response:
    generation = await lifetime.enter_async_context(gateway.generate(body.request(pinned)))
    return await TextReply(generation, body.stream_options.include_usage).respond()
