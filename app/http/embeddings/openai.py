"""OpenAI's embeddings."""

import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field, PositiveInt

from app.http.inputs import Body, Fingerprint, GatewayDep, Some, TokenIds
from app.http.replies import Json, provenance
from app.messages import EmbedRequest, Target

router = APIRouter(tags=["OpenAI"])


class EmbeddingsBody(Body):
    harmless = frozenset({"user"})

    model: str
    input: str | Some[str] | TokenIds | Some[TokenIds]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    truncate: bool | None = None
    prompt_name: Annotated[str, Field(max_length=256)] | None = None

    def request(self, target: Target) -> EmbedRequest:
        single = isinstance(self.input, str) or isinstance(self.input[0], int)
        inputs: Any = [self.input] if single else self.input
        return EmbedRequest(
            target, inputs, truncate=self.truncate, prompt_name=self.prompt_name, dimensions=self.dimensions
        )


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    target = await gateway.resolve(Target(body.model, pinned))
    result = await gateway.call(body.request(target))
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
    return Json(reply, headers=provenance(result.fingerprint))
