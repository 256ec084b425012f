"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Response

from app.gateway.routing import Candidate
from app.http.anthropic.request import CountTokensRequest, MessagesRequest
from app.http.anthropic.response import MessagesWriter
from app.http.inputs import ExitStackDep, FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import GenerateRequest, Target
from app.protocol.headers import model_headers

router = APIRouter(tags=["Anthropic"])


@router.post("/v1/messages")
async def create_message(
    body: MessagesRequest, gateway: GatewayDep, stack: ExitStackDep, pinned: FingerprintHeader = None
) -> Response:
    """Generate the next message of a conversation."""
    generation = await stack.enter_async_context(gateway.generate(body.to_request(pinned)))
    return await MessagesWriter(generation, body.shows_reasoning).respond()


@router.post("/v1/messages/count_tokens")
async def count_tokens(
    body: CountTokensRequest, gateway: GatewayDep, pinned: FingerprintHeader = None
) -> Json:
    """Count a conversation's input tokens, for the model that would answer it."""
    candidate = Candidate(GenerateRequest(Target(body.model, pinned), body.to_chat()))
    chosen = await gateway.route([candidate], dry_run=True)
    tokens = await gateway.tokenize(target := chosen.request.target, chosen.request.prompts[0])
    headers = model_headers(pinned or gateway.describe(target.model).fingerprint, chosen.decision)
    return Json({"input_tokens": len(tokens)}, headers=headers)
