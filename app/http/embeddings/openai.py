"""OpenAI's `/v1/embeddings`."""

from typing import Annotated, Literal

from fastapi import APIRouter

from app.http.embeddings.cohere import ENCODINGS
from app.http.embeddings.fields import EmbeddingFields
from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.protocol.headers import encoder_headers
from app.protocol.objects import NonEmptyList, TokenIds, as_batch, named

router = APIRouter(tags=["OpenAI"])


class EmbeddingRequest(EmbeddingFields):
    """A request to embed one or more inputs, each a text or a list of token ids."""

    input: Annotated[str | NonEmptyList[str] | TokenIds | NonEmptyList[TokenIds], named("input", "content")]
    encoding_format: Literal["float", "base64"] = "float"


@router.post("/v1/embeddings")
@router.post("/embeddings", include_in_schema=False)  # as in text-embeddings-inference
async def embeddings(body: EmbeddingRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Return an embedding for each input."""
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    result = await gateway.call(body.to_request(target, as_batch(body.input)))
    vectors = ENCODINGS[body.encoding_format](result.vectors)
    reply = {
        "object": "list",
        "model": target.model,
        "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(vectors)],
        "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
    }
    return Json(reply, headers=encoder_headers(result))
