"""`/v2/embed`, for Cohere's clients. Their rerank routes are in `rerank`."""

import base64
import uuid
from typing import ClassVar, Literal

from fastapi import APIRouter
from pydantic import PositiveInt

from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import EmbedRequest
from app.protocol.headers import model_headers
from app.protocol.objects import NonEmptyList, RequestBody

router = APIRouter(tags=["Vectors"])
_PROMPT_NAMES = {"search_query": "query", "search_document": "document"}


class CohereEmbedRequest(RequestBody):
    """A request to embed texts."""

    unsupported_keys: ClassVar = {"images": [[]], "inputs": [[]]}
    remedies: ClassVar = dict.fromkeys(unsupported_keys, "send 'texts'")

    model: str | None = None
    texts: NonEmptyList[str]
    input_type: Literal["search_query", "search_document", "classification", "clustering"] | None = None
    embedding_types: NonEmptyList[Literal["float", "base64"]] | None = None
    output_dimension: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    truncate: Literal["NONE", "START", "END"] = "END"


@router.post("/v2/embed")
async def embed(body: CohereEmbedRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Embed as Cohere does: long texts are truncated, and `input_type` chooses the model's prompt."""
    request = EmbedRequest(
        await resolve_or_first(gateway, "embedder", body.model, pinned),
        body.texts,
        truncate=body.truncate != "NONE",
        prompt_name=_PROMPT_NAMES.get(body.input_type or ""),
        dimensions=body.output_dimension,
        truncate_left=body.truncate == "START",
        max_tokens=body.max_tokens,
    )
    result = await gateway.call(request)
    embeddings = {
        kind: result.vectors.tolist()
        if kind == "float"
        else [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in result.vectors]
        for kind in set(body.embedding_types or ["float"])
    }
    reply = {"id": uuid.uuid4().hex, "response_type": "embeddings_by_type", "embeddings": embeddings}
    meta = {"tokens": {"input_tokens": result.tokens}}
    return Json(reply | {"texts": body.texts, "meta": meta}, headers=model_headers(result.fingerprint))
