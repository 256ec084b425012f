"""`/v1/rerank`, as Cohere's and Jina's clients send it."""

from typing import Any

from fastapi import APIRouter
from pydantic import PositiveInt

from app.http.inputs import Body, Fingerprint, GatewayDep, Part, Some
from app.http.replies import Json, provenance
from app.messages import RerankRequest, Target

router = APIRouter(tags=["Vectors"])


class Document(Part):
    text: str


class RerankBody(Body):
    model: str
    query: str
    documents: Some[str] | Some[Document]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    truncate: bool | None = None


@router.post("/v1/rerank")
async def rerank(body: RerankBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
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
    }
    return Json(reply | {"truncated": result.truncated}, headers=provenance(result.fingerprint))
