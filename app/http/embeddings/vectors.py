"""`/embed` and `/similarity`: embeddings for callers that need neither a model's name nor an SDK."""

import time
from dataclasses import replace
from typing import Any

from fastapi import APIRouter

from app.errors import ModelNotFound
from app.gateway.gateway import Gateway
from app.http.inputs import Body, Fingerprint, GatewayDep, Some
from app.http.replies import Json, provenance
from app.messages import Embeddings, EmbedRequest, Target

router = APIRouter(tags=["Vectors"])


class EmbedBody(Body):
    texts: Some[str]
    normalize: bool = True
    model: str | None = None


class SimilarityBody(Body):
    query: str
    documents: Some[str]
    model: str | None = None


@router.post("/embed")
async def embed(body: EmbedBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    began = time.perf_counter()
    target = await _target(gateway, body.model, pinned)
    result = await gateway.call(EmbedRequest(target, body.texts, body.normalize, truncate=True))
    count, dim = result.vectors.shape
    return _reply({"embeddings": result.vectors.tolist(), "dim": dim, "count": count}, result, began)


@router.post("/similarity")
async def similarity(body: SimilarityBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    began = time.perf_counter()
    target = await _target(gateway, body.model, pinned)
    query = await gateway.call(EmbedRequest(target, [body.query], truncate=True, prompt_name="query"))
    same = replace(target, fingerprint=query.fingerprint)  # vectors of other weights would not compare
    documents = await gateway.call(EmbedRequest(same, body.documents, truncate=True, prompt_name="document"))
    cosines = (documents.vectors @ query.vectors[0]).clip(-1, 1)
    both = replace(documents, truncated=query.truncated + documents.truncated)
    return _reply({"scores": cosines.tolist()}, both, began)


async def _target(gateway: Gateway, model: str | None, fingerprint: str | None) -> Target:
    name = gateway.view.first_embedder if model is None else model
    if name is None:
        raise ModelNotFound("This server has no embedder.", "model")
    return await gateway.resolve(Target(name, fingerprint))


def _reply(content: dict[str, Any], result: Embeddings, began: float) -> Json:
    content |= {"time_ms": round(1000 * (time.perf_counter() - began), 2), "truncated": result.truncated}
    return Json(content, headers=provenance(result.fingerprint))
