"""Anthropic's Messages API."""

from fastapi import APIRouter, Response

from app.gateway.routing import Candidate
from app.http.anthropic.body import ConversationBody, MessagesBody
from app.http.anthropic.reply import MessageReply
from app.http.inputs import Fingerprint, GatewayDep, Lifetime
from app.http.replies import Json, provenance
from app.messages import GenerateRequest, Target

router = APIRouter(tags=["Anthropic"])


@router.post("/v1/messages")
async def create_message(
    body: MessagesBody, gateway: GatewayDep, lifetime: Lifetime, pinned: Fingerprint = None
) -> Response:
    generation = await lifetime.enter_async_context(gateway.generate(body.request(pinned)))
    return await MessageReply(generation, body.shows_thoughts).respond()


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: ConversationBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    candidate = Candidate(GenerateRequest(Target(body.model, pinned), body.chat()))
    chosen = await gateway.route([candidate], dry_run=True)
    tokens = await gateway.tokenize(chosen.request.target, chosen.request.prompts[0])
    headers = provenance(pinned or gateway.view.fingerprint(chosen.request.target.model), chosen.decision)
    return Json({"input_tokens": len(tokens)}, headers=headers)
