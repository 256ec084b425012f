"""`/embed` and `/similarity`: simple embedding routes that need neither a model name nor an SDK."""

import time
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter

from app.http.embeddings import default_task, tei
from app.http.embeddings.fields import EmbeddingFields
from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import Embeddings
from app.protocol.headers import encoder_headers
from app.protocol.objects import NonEmptyList, WithKey, WithoutKey, by_key

router = APIRouter(tags=["Vectors"])
router.include_router(default_task.router)


class SimpleEmbeddingRequest(EmbeddingFields):
    """A request to embed some texts, which are cut unless it forbids that."""

    truncates_by_default = True

    texts: NonEmptyList[str]


class SimilarityRequest(EmbeddingFields):
    """A request to compare documents with a query."""

    truncates_by_default = True

    query: str
    documents: NonEmptyList[str]


@router.post("/embed")
async def embed(
    body: Annotated[WithKey[tei.TeiEmbedRequest] | WithoutKey[SimpleEmbeddingRequest], by_key("inputs")],
    gateway: GatewayDep,
    pinned: FingerprintHeader = None,
) -> Json:
    """Return an embedding for each text. With `inputs`, the request and the reply are TEI's."""
    if isinstance(body, tei.TeiEmbedRequest):
        return await tei.embed(body, gateway, pinned)
    start = time.perf_counter()
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    result = await gateway.call(body.to_request(target, body.texts))
    count, dim = result.vectors.shape
    return _timed_response({"embeddings": result.vectors.tolist(), "dim": dim, "count": count}, result, start)


@router.post("/similarity")
async def similarity(
    body: Annotated[WithKey[tei.TeiSimilarityRequest] | WithoutKey[SimilarityRequest], by_key("inputs")],
    gateway: GatewayDep,
    pinned: FingerprintHeader = None,
) -> Json:
    """Return the cosine similarity of each document to the query. With `inputs`, the shapes are TEI's."""
    if isinstance(body, tei.TeiSimilarityRequest):
        return await tei.similarity(body, gateway, pinned)
    start = time.perf_counter()
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    query = await gateway.call(replace(body.to_request(target, [body.query], "query"), normalize=True))
    target = replace(target, fingerprint=query.fingerprint)  # all must come from the same weights
    request = replace(body.to_request(target, body.documents, "document"), normalize=True)
    documents = await gateway.call(request)
    cosines = (documents.vectors @ query.vectors[0]).clip(-1, 1)
    both = replace(documents, truncated=query.truncated + documents.truncated)
    return _timed_response({"scores": cosines.tolist()}, both, start)


def _timed_response(content: dict[str, Any], result: Embeddings, start: float) -> Json:
    content |= {"time_ms": round(1000 * (time.perf_counter() - start), 2), "truncated": result.truncated}
    return Json(content, headers=encoder_headers(result))
