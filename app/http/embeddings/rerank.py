"""`/v1/rerank` and `/v2/rerank`, for the clients of Cohere, Jina and vLLM."""

import uuid
from typing import Any

from fastapi import APIRouter
from pydantic import PositiveInt

from app.gateway.gateway import Gateway
from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import RerankRequest
from app.protocol.headers import model_headers
from app.protocol.objects import NonEmptyList, RequestBody, RequestObject, TruncationLength

router = APIRouter(tags=["Vectors"])


class RerankDocument(RequestObject):
    """A document given as an object."""

    text: str


class RerankingRequest(RequestBody):
    """A request to rank documents by their relevance to a query."""

    no_op_keys = frozenset({"user", "request_id"})

    model: str | None = None
    query: str
    documents: NonEmptyList[str] | NonEmptyList[RerankDocument]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    truncate: bool | None = None
    truncate_prompt_tokens: TruncationLength | None = None
    max_tokens_per_doc: PositiveInt | None = None


@router.post("/v1/rerank")
async def rerank(body: RerankingRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Score each document against the query, and return them with the most relevant first."""
    return await _rerank(body, gateway, pinned, as_cohere=False)


@router.post("/v2/rerank")
async def rerank_v2(body: RerankingRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Rerank as Cohere does: long documents are truncated, and scores lie between 0 and 1."""
    return await _rerank(body, gateway, pinned, as_cohere=True)


async def _rerank(body: RerankingRequest, gateway: Gateway, pinned: str | None, as_cohere: bool) -> Json:
    target = await resolve_or_first(gateway, "reranker", body.model, pinned)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    truncates = body.truncate_prompt_tokens or (as_cohere and body.truncate is None)
    request = RerankRequest(
        target,
        body.query,
        texts,
        truncate=True if truncates else body.truncate,
        max_tokens=None if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens,
        max_document_tokens=body.max_tokens_per_doc,
    )
    result = await gateway.call(request)
    scores = result.probabilities if as_cohere else result.scores

    def entry(index: int) -> dict[str, Any]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    best = (-result.scores).argsort(kind="stable")[: body.top_n].tolist()
    reply = {
        "model": target.model,
        "results": list(map(entry, best)),
        "usage": {"total_tokens": result.tokens},
        "truncated": result.truncated,
    }
    if as_cohere:
        reply |= {"id": uuid.uuid4().hex, "meta": {"tokens": {"input_tokens": result.tokens}}}
    return Json(reply, headers=model_headers(result.fingerprint))
