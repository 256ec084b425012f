"""Anthropic's Messages API."""

from fastapi import APIRouter, Response

from app.http.anthropic.body import ConversationBody, MessagesBody
from app.http.anthropic.reply import MessageReply
from app.http.inputs import Fingerprint, Lifetime, Models
from app.http.replies import Json, provenance
from app.messages import GenerateRequest, Target

router = APIRouter(tags=["Anthropic"])


@router.post("/v1/messages")
async def create_message(
    body: MessagesBody, models: Models, lifetime: Lifetime, pinned: Fingerprint = None
) -> Response:
    generation = await lifetime.enter_async_context(models.generate(body.request(pinned)))
    return await MessageReply(generation, body.shows_thoughts).respond()


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: ConversationBody, models: Models, pinned: Fingerprint = None) -> Json:
    request, decision = await models.route(GenerateRequest(Target(body.model, pinned), body.chat()))
    tokens = await models.tokenize(request.target, request.prompts[0])
    headers = provenance(pinned or models.directory.fingerprint(request.target.model), decision)
    return Json({"input_tokens": len(tokens)}, headers=headers)
