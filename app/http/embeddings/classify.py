"""`/classify`: a classifier's label for each text, and the model that a router would send it to."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from app.errors import InvalidRequest
from app.gateway.routing import joined_history
from app.http.embeddings.fields import EncoderFields
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import ClassifyRequest, Target
from app.protocol.headers import encoder_headers
from app.protocol.objects import (
    FailFastList,
    NonEmptyList,
    RequestObject,
    RouterFeatures,
    as_batch,
)

router = APIRouter(tags=["Routing"])


class HistoryMessage(RequestObject):
    """An earlier message of the conversation."""

    role: str = "user"
    content: str


class ClassificationRequest(EncoderFields):
    """A request for a router's labels. `history` and `features` apply to every text in `input`."""

    model: str = Field()
    input: str | Annotated[NonEmptyList[str], Field(max_length=2048)]
    history: str | Annotated[FailFastList[str | HistoryMessage], Field(max_length=4096)] = ""
    features: RouterFeatures = Field(default=[])

    def to_request(self, target: Target) -> ClassifyRequest:
        entries = [self.history] if isinstance(self.history, str) else self.history
        turns = [HistoryMessage(content=turn) if isinstance(turn, str) else turn for turn in entries]
        history = joined_history([turn.content for turn in turns if turn.role in ("user", "assistant")])
        return self.to_classify_request(
            target, as_batch(self.input), history=history, features=tuple(self.features)
        )


@router.post("/classify")
async def classify(
    body: ClassificationRequest, gateway: GatewayDep, pinned: FingerprintHeader = None
) -> Json:
    """Return each text's label, probabilities and route, without generating anything."""
    request = body.to_request(await gateway.resolve(Target(body.model, pinned)))
    model = gateway.describe(request.target.model)
    no_history = InvalidRequest(f"Model '{body.model}' was not trained with history.", "history")
    if request.history and model.owner == request.target.model and model.info and not model.info.uses_history:
        raise no_history
    result, decisions = await gateway.classify(request)
    if request.history and result.ignores_history:  # of an adapter, only its replica knows
        raise no_history
    data = [
        {
            "index": i,
            "label": decision.label,
            "probs": probs,
            "confident": decision.confident,
            "route": decision.route and decision.route.model,
        }
        | ({"decision_id": decision.id} if decision.id else {})
        for i, (decision, probs) in enumerate(zip(decisions, result.probs.tolist(), strict=True))
    ]
    return Json({"labels": result.labels, "data": data}, headers=encoder_headers(result))
