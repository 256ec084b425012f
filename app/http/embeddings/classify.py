"""`/classify`: what a router makes of a text, and where it would send it."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from app.errors import InvalidRequest
from app.gateway.routing import joined_history
from app.http.inputs import Body, Features, Fingerprint, GatewayDep, Items, Part, Some
from app.http.replies import Json, provenance
from app.messages import ClassifyRequest, Target

router = APIRouter(tags=["Routing"])


class EarlierTurn(Part):
    role: str = "user"
    content: str


class ClassifyBody(Body):
    model: str
    input: str | Annotated[Some[str], Field(max_length=2048)]
    history: str | Annotated[Items[str | EarlierTurn], Field(max_length=4096)] = ""
    features: Features = Field(default=[])
    truncate: bool = False

    def request(self, target: Target) -> ClassifyRequest:
        texts = [self.input] if isinstance(self.input, str) else self.input
        given = [self.history] if isinstance(self.history, str) else self.history
        turns = [EarlierTurn(content=turn) if isinstance(turn, str) else turn for turn in given]
        history = joined_history([turn.content for turn in turns if turn.role in ("user", "assistant")])
        return ClassifyRequest(target, texts, self.truncate, history, tuple(self.features))


@router.post("/classify")
async def classify(body: ClassifyBody, gateway: GatewayDep, pinned: Fingerprint = None) -> Json:
    request = body.request(await gateway.resolve(Target(body.model, pinned)))
    if request.history and (info := gateway.view.info(request.target.model)) and not info.uses_history:
        raise InvalidRequest(f"Model '{body.model}' was not trained with history.", "history")
    result, decisions = await gateway.classify(request)
    data = [
        {
            "index": i,
            "label": d.label,
            "probs": probs,
            "confident": d.confident,
            "route": d.route and d.route.model,
        }
        for i, (d, probs) in enumerate(zip(decisions, result.probs.tolist(), strict=True))
    ]
    return Json({"labels": result.labels, "data": data}, headers=provenance(result.fingerprint))
