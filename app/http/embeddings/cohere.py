"""`/v1/embed` and `/v2/embed`, for Cohere's clients. Their rerank routes are in `rerank`."""

import base64
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter

from app.gateway.gateway import Gateway
from app.http.embeddings.fields import EmbeddingFields
from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import Embeddings, Scores
from app.protocol.headers import encoder_headers
from app.protocol.objects import NonEmptyList, unsupported

router = APIRouter(tags=["Vectors"])
ENCODINGS: dict[str, Callable[[Any], list[Any]]] = {
    "float": lambda vectors: vectors.tolist(),
    "base64": lambda vectors: [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")],
    "binary": lambda vectors: (np.packbits(vectors > 0, axis=1).astype(int) - 128).tolist(),
    "ubinary": lambda vectors: np.packbits(vectors > 0, axis=1).tolist(),
}


class CohereEmbedRequest(EmbeddingFields):
    """A request to embed texts."""

    unsupported_keys = EmbeddingFields.unsupported_keys | unsupported("send 'texts'", inputs=[[]])
    truncates_by_default = True

    texts: NonEmptyList[str]
    embedding_types: NonEmptyList[Literal["float", "base64", "binary", "ubinary"]] | None = None


def cohere_fields(result: Embeddings | Scores) -> dict[str, Any]:
    """Return the fields that each of Cohere's replies has."""
    meta: dict[str, Any] = {key: {"input_tokens": result.tokens} for key in ("tokens", "billed_units")}
    if result.truncated:
        meta["warnings"] = [f"{result.truncated} of the inputs were too long, and were cut."]
    return {"id": uuid.uuid4().hex, "meta": meta, "truncated": result.truncated}


@router.post("/v1/embed", include_in_schema=False)
async def embed_v1(body: CohereEmbedRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Embed as `/v2/embed` does. Without `embedding_types`, the embeddings are a plain list."""
    return await _embed(body, gateway, pinned, body.embedding_types)


@router.post("/v2/embed")
async def embed(body: CohereEmbedRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Embed as Cohere does: long texts are truncated, and `input_type` chooses the model's prompt."""
    return await _embed(body, gateway, pinned, body.embedding_types or ["float"])


async def _embed(
    body: CohereEmbedRequest, gateway: Gateway, pinned: str | None, kinds: Sequence[str] | None
) -> Json:
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    result = await gateway.call(body.to_request(target, body.texts))
    by_type = {kind: ENCODINGS[kind](result.vectors) for kind in set(kinds or ["float"])}
    reply = {
        "response_type": "embeddings_by_type" if kinds else "embeddings_floats",
        "embeddings": by_type if kinds else by_type["float"],
        "texts": body.texts,
    }
    return Json(reply | cohere_fields(result), headers=encoder_headers(result))
