"""`/v1/rerank`, compatible with Cohere's and Jina's clients."""

from typing import Any

from fastapi import APIRouter
from pydantic import PositiveInt

from app.http.inputs import FingerprintHeader, GatewayDep, NonEmptyList, RequestBody, RequestObject
from app.http.replies import Json, model_headers
from app.messages import RerankRequest, Target

router = APIRouter(tags=["Vectors"])


class RerankDocument(RequestObject):
    """A document given as an object."""

    text: str


class RerankingRequest(RequestBody):
    """A request to rank documents by their relevance to a query."""

    model: str
    query: str
    documents: NonEmptyList[str] | NonEmptyList[RerankDocument]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    truncate: bool | None = None


@router.post("/v1/rerank")
async def rerank(body: RerankingRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Score each document against the query, and return them with the most relevant first."""
    target = await gateway.resolve(Target(body.model, pinned))
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    result = await gateway.call(RerankRequest(target, body.query, texts, body.truncate))

    def entry(index: int) -> dict[str, Any]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": float(result.scores[index]), **document}

    best = (-result.scores).argsort(kind="stable")[: body.top_n].tolist()
    reply = {
        "model": target.model,
        "results": list(map(entry, best)),
        "usage": {"total_tokens": result.tokens},
        "truncated": result.truncated,
    }
    return Json(reply, headers=model_headers(result.fingerprint))
