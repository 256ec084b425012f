"""`/v2/embed`, for Cohere's clients. Their rerank routes are in `rerank`."""

import base64
import uuid
from typing import Any, Literal

from fastapi import APIRouter

from app.http.embeddings.fields import EmbeddingFields
from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import Embeddings, Scores
from app.protocol.headers import encoder_headers
from app.protocol.objects import NonEmptyList, unsupported

router = APIRouter(tags=["Vectors"])


class CohereEmbedRequest(EmbeddingFields):
    """A request to embed texts."""

    unsupported_keys = EmbeddingFields.unsupported_keys | unsupported("send 'texts'", inputs=[[]])
    truncates_by_default = True

    texts: NonEmptyList[str]
    embedding_types: NonEmptyList[Literal["float", "base64"]] | None = None


def cohere_fields(result: Embeddings | Scores) -> dict[str, Any]:
    """Return the fields that each of Cohere's replies has."""
    meta: dict[str, Any] = {"tokens": {"input_tokens": result.tokens}}
    if result.truncated:
        meta["warnings"] = [f"{result.truncated} of the inputs were too long, and were cut."]
    return {"id": uuid.uuid4().hex, "meta": meta, "truncated": result.truncated}


@router.post("/v2/embed")
async def embed(body: CohereEmbedRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Embed as Cohere does: long texts are truncated, and `input_type` chooses the model's prompt."""
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    result = await gateway.call(body.to_request(target, body.texts))
    embeddings = {
        kind: result.vectors.tolist()
        if kind == "float"
        else [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in result.vectors]
        for kind in set(body.embedding_types or ["float"])
    }
    reply = {"response_type": "embeddings_by_type", "embeddings": embeddings, "texts": body.texts}
    return Json(reply | cohere_fields(result), headers=encoder_headers(result))
