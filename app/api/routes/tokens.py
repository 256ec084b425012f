"""vLLM's `/tokenize` and `/detokenize`."""

from typing import ClassVar

from fastapi import APIRouter
from pydantic import Field, NonNegativeInt

from app.api.inputs import Body, Fingerprint, Items, Models
from app.api.replies import Json, provenance
from app.api.routes.openai_bodies import Messages, TemplateVariables
from app.errors import InvalidRequest
from app.messages import Chat, Prompt, Target, Text

router = APIRouter(tags=["Tokens"])


class TokenizeBody(Body):
    unsupported: ClassVar = {"return_token_strs": [False], "continue_final_message": [False], "tools": [[]]}

    model: str
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: TemplateVariables = Field(default={})

    def as_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            return Text(self.prompt, self.add_special_tokens is not False)
        if self.prompt is not None or self.messages is None:
            raise InvalidRequest("Give either 'prompt' or 'messages'.", "prompt")
        if self.add_special_tokens:
            raise InvalidRequest(
                "The chat template alone adds a chat's special tokens.", "add_special_tokens"
            )
        messages = [message.flattened() for message in self.messages]
        return Chat(messages, self.chat_template_kwargs, self.add_generation_prompt)


class DetokenizeBody(Body):
    model: str
    tokens: Items[NonNegativeInt]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, models: Models, pinned: Fingerprint = None) -> Json:
    tokens = await models.tokenize(Target(body.model, pinned), body.as_prompt())
    info = models.gates[models.owner(body.model)].state.info
    reply = {"count": len(tokens), "max_model_len": info and info.max_length, "tokens": tokens}
    return Json(reply, headers=provenance(pinned or models.fingerprint(body.model)))


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, models: Models, pinned: Fingerprint = None) -> Json:
    text = await models.detokenize(Target(body.model, pinned), body.tokens)
    return Json({"prompt": text}, headers=provenance(pinned or models.fingerprint(body.model)))
