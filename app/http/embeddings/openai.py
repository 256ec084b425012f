"""OpenAI's `/v1/embeddings`."""

import base64
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter
from pydantic import Field, PositiveInt

from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import EmbedRequest, Target
from app.protocol.headers import model_headers
from app.protocol.objects import NonEmptyList, RequestBody, TokenIds, TruncationLength, as_batch

router = APIRouter(tags=["OpenAI"])


class EmbeddingRequest(RequestBody):
    """A request to embed one or more inputs, each a text or a list of token ids."""

    no_op_keys = frozenset({"user", "request_id"})
    unsupported_keys: ClassVar = {"add_special_tokens": [True], "messages": []}

    model: str | None = None
    input: str | NonEmptyList[str] | TokenIds | NonEmptyList[TokenIds]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    normalize: bool = True
    truncate: bool | None = None
    truncate_prompt_tokens: TruncationLength | None = None
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: Annotated[str, Field(max_length=256)] | None = None

    def to_request(self, target: Target) -> EmbedRequest:
        return EmbedRequest(
            target,
            as_batch(self.input),
            self.normalize,
            truncate=True if self.truncate_prompt_tokens else self.truncate,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            truncate_left=self.truncation_side == "left",
            max_tokens=None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens,
        )


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Return an embedding for each input."""
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    result = await gateway.call(body.to_request(target))
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(row.tobytes()).decode() for row in result.vectors.astype("<f4")]
    else:
        vectors = result.vectors.tolist()
    reply = {
        "object": "list",
        "model": target.model,
        "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(vectors)],
        "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
    }
    return Json(reply, headers=model_headers(result.fingerprint))
