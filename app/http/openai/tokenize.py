"""vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import ConfigDict, NonNegativeInt

from app.errors import InvalidRequest
from app.gateway.gateway import Gateway
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import DetokenizeRequest, Prompt, Target, TextPrompt, TokenizerInfoRequest
from app.protocol.fields import MessageList
from app.protocol.headers import model_headers
from app.protocol.objects import FailFastList, RequestBody, named, unsupported
from app.protocol.openai.messages import ChatMessage
from app.protocol.openai.request import ChatTemplateFields

router = APIRouter(tags=["Tokens"])


def _require_model(schema: dict[str, Any]) -> None:
    schema["required"] = ["model", *schema.get("required", [])]


class TokenizerChoice(RequestBody):
    """The name of a tokenizer's model. It is required, except by a server with a `default_tokenizer`."""

    model_config = ConfigDict(json_schema_extra=_require_model)

    model: str | None = None


class TokenizationRequest(ChatTemplateFields, TokenizerChoice):
    """A request for the token ids of either a `prompt` or a chat's `messages`."""

    hint_keys = ChatTemplateFields.hint_keys | {"return_token_strs": [False], "with_pieces": [False]}

    prompt: Annotated[str | None, named("prompt", "content", "inputs")] = None
    add_special_tokens: Annotated[bool | None, named("add_special_tokens", "add_special")] = None
    messages: MessageList[ChatMessage] | None = None

    def to_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            for param in ("tools", "continue_final_message", "system", "instructions"):
                if getattr(self, param):
                    raise InvalidRequest(f"'{param}' goes with 'messages', not with 'prompt'.", param)
            return TextPrompt(self.prompt, self.add_special_tokens is not False)
        if self.prompt is not None or self.messages is None:
            raise InvalidRequest("Give either 'prompt' or 'messages'.", "prompt")
        if self.add_special_tokens:
            raise InvalidRequest(
                "The chat template alone adds a chat's special tokens.", "add_special_tokens"
            )
        return self.to_chat(self.messages)


class DetokenizationRequest(TokenizerChoice):
    """A request for the text of some token ids."""

    unsupported_keys = unsupported("leave their ids out", skip_special_tokens=[False])

    tokens: FailFastList[NonNegativeInt]


async def _resolve(gateway: Gateway, model: str | None, pinned: str | None) -> Target:
    """Resolve a name, or else the config's. The first generator would give another model wrong tokens."""
    if (model := gateway.config.default_tokenizer if model is None else model) is None:
        raise InvalidRequest("'model' is required, unless the config has a `default_tokenizer`.", "model")
    return await gateway.resolve(Target(model, pinned))


@router.get("/tokenizer_info")
async def tokenizer_info(
    gateway: GatewayDep, model: str | None = None, pinned: FingerprintHeader = None
) -> Json:
    """Return the chat template and named tokens of `model`, the `default_tokenizer` or the first model."""
    name = model or gateway.config.default_tokenizer or gateway.first_of_kind("generator")
    return Json(await gateway.call(TokenizerInfoRequest(await _resolve(gateway, name, pinned))))


@router.post("/tokenize")
async def tokenize(body: TokenizationRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Return the token ids that the model would be given for a prompt or a chat."""
    target = await _resolve(gateway, body.model, pinned)
    tokens = await gateway.tokenize(target, body.to_prompt())
    model = gateway.describe(target.model)
    reply = {"count": len(tokens), "max_model_len": model.info and model.info.max_length, "tokens": tokens}
    return Json(reply, headers=model_headers(pinned or model.fingerprint))


@router.post("/detokenize")
async def detokenize(
    body: DetokenizationRequest, gateway: GatewayDep, pinned: FingerprintHeader = None
) -> Json:
    """Return the text of some token ids."""
    target = await _resolve(gateway, body.model, pinned)
    text = await gateway.call(DetokenizeRequest(target, body.tokens))
    headers = model_headers(pinned or gateway.describe(target.model).fingerprint)
    return Json({"prompt": text}, headers=headers)
