"""The routes of OpenAI's chat completions and text completions."""

from fastapi import APIRouter, Response

from app.http.inputs import ExitStackDep, FingerprintHeader, GatewayDep
from app.http.openai.response import ChatCompletionWriter, CompletionWriter
from app.protocol.openai.request import ChatCompletionRequest, CompletionRequest

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions")
async def chat(
    body: ChatCompletionRequest, gateway: GatewayDep, stack: ExitStackDep, pinned: FingerprintHeader = None
) -> Response:
    """Generate the next message of a chat."""
    generation = await stack.enter_async_context(gateway.generate(body.to_request(pinned)))
    return await ChatCompletionWriter(generation, body).respond()


@router.post("/v1/completions")
async def complete(
    body: CompletionRequest, gateway: GatewayDep, stack: ExitStackDep, pinned: FingerprintHeader = None
) -> Response:
    """Continue one or more prompts, without a chat template."""
    generation = await stack.enter_async_context(gateway.generate(body.to_request(pinned)))
    return await CompletionWriter(generation, body).respond()
