"""`/v1/rerank` and `/v2/rerank`, for the clients of Cohere, Jina and vLLM."""

from typing import Annotated, Any

from fastapi import APIRouter, Request

from app.gateway.gateway import Gateway
from app.http.embeddings.cohere import cohere_fields
from app.http.embeddings.fields import RankingFields
from app.http.embeddings.models import resolve_or_first
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.protocol.headers import encoder_headers
from app.protocol.objects import NonEmptyList, RequestObject, named

router = APIRouter(tags=["Vectors"])


class RerankDocument(RequestObject):
    """A document given as an object."""

    text: str


class RerankingRequest(RankingFields):
    """A request to rank documents by their relevance to a query."""

    documents: Annotated[NonEmptyList[str | RerankDocument], named("documents", "texts")]


@router.post("/v1/rerank")
async def rerank_v1(
    body: RerankingRequest, request: Request, gateway: GatewayDep, pinned: FingerprintHeader = None
) -> Json:
    """Score each document against the query, and return them with the most relevant first.

    Cohere's SDKs, which name themselves in their headers, are answered as on `/v2/rerank`.
    """
    client = " ".join(request.headers.get(name, "") for name in ("user-agent", "x-fern-sdk-name"))
    return await rerank(body, gateway, pinned, as_cohere="cohere" in client.lower())


@router.post("/v2/rerank")
async def rerank_v2(body: RerankingRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Rerank as Cohere does: long documents are truncated, and scores lie between 0 and 1."""
    return await rerank(body, gateway, pinned, as_cohere=True)


async def rerank(
    body: RerankingRequest, gateway: Gateway, pinned: str | None, as_cohere: bool = False
) -> Json:
    if as_cohere and body.truncate is None:
        body = body.model_copy(update={"truncate": True})
    target = await resolve_or_first(gateway, "reranker", body.model, pinned)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    result = await gateway.call(body.to_request(target, body.query, texts))
    scores = body.scores(result, as_probabilities=as_cohere)

    def entry(index: int) -> dict[str, Any]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **document}

    reply = {
        "model": target.model,
        "results": list(map(entry, body.best(result))),
        "usage": {"total_tokens": result.tokens},
        "truncated": result.truncated,
    }
    return Json(reply | cohere_fields(result) if as_cohere else reply, headers=encoder_headers(result))
