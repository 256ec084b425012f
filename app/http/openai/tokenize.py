"""vLLM's `/tokenize` and `/detokenize`."""

from typing import ClassVar

from fastapi import APIRouter
from pydantic import NonNegativeInt

from app.errors import InvalidRequest
from app.http.generation.fields import Messages
from app.http.inputs import Body, Fingerprint, GatewayDep, Items
from app.http.openai.bodies import Templated
from app.http.openai.messages import Message
from app.http.replies import Json, provenance
from app.messages import DetokenizeRequest, Prompt, Target, Text

router = APIRouter(tags=["Tokens"])


class TokenizeBody(Body, Templated):
    unsupported: ClassVar = {"return_token_strs": [False]}

    model: str
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Messages[Message] | None = None

    def as_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            if self.tools or self.continue_final_message:
                param = "tools" if self.tools else "continue_final_message"
                raise InvalidRequest(f"'{param}' goes with 'messages', not with 'prompt'.", param)
            return Text(self.prompt, self.add_special_tokens is not False)
        if self.prompt is not None or self.messages is None:
            raise InvalidRequest("Give either 'prompt' or 'messages'.", "prompt")
        if self.add_special_tokens:
            raise InvalidRequest(
                "The chat template alone adds a chat's special tokens.", "add_special_tokens"
            )
        return self.chat(self.messages)


class DetokenizeBody(Body):
    model: str
    tokens: Items[NonNegativeInt]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    target = await gateway.resolve(Target(body.model, pinned))
    tokens = await gateway.tokenize(target, body.as_prompt())
    info = gateway.view.info(target.model)
    reply = {"count": len(tokens), "max_model_len": info and info.max_length, "tokens": tokens}
    return Json(reply, headers=provenance(pinned or gateway.view.fingerprint(target.model)))


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    target = await gateway.resolve(Target(body.model, pinned))
    text = await gateway.call(DetokenizeRequest(target, body.tokens))
    return Json({"prompt": text}, headers=provenance(pinned or gateway.view.fingerprint(target.model)))
