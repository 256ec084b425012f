"""text-embeddings-inference's `POST /`, to which Hugging Face's clients send every task."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from app.gateway.gateway import Gateway
from app.http.embeddings import tei
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import Target
from app.protocol.validation import validate_body

router = APIRouter(include_in_schema=False)
Task = tuple[type[BaseModel], Callable[[Any, Gateway, str | None], Awaitable[Json]]]


@router.post("/")
@router.post("/invocations")  # SageMaker's name for it
async def default_task(body: dict[str, Any], gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    request_type, answer = await _choose_task(body, gateway)
    return await answer(validate_body(request_type, body), gateway, pinned)


async def _choose_task(body: dict[str, Any], gateway: Gateway) -> Task:
    """Tell the task by the body's shape, or else by the kind of the model. TEI itself has only one model."""
    inputs, model = body.get("inputs"), body.get("model")
    if inputs is None and "query" in body:
        return tei.TeiRerankRequest, tei.rerank_texts
    if isinstance(inputs, dict):
        return tei.TeiSimilarityRequest, tei.similarity
    if isinstance(model, str):
        target = await gateway.resolve(Target(model))
        embeds = gateway.describe(target.model).kind == "embedder"
    else:
        embeds = bool(gateway.first_of_kind("embedder")) and not _is_batch_of_lists(inputs)
    return (tei.TeiEmbedRequest, tei.embed) if embeds else (tei.TeiPredictRequest, tei.predict)


def _is_batch_of_lists(inputs: object) -> bool:
    """Return whether the inputs are lists of texts, which only `/predict` takes."""
    match inputs:
        case [[str(), *_], *_]:
            return True
    return False
