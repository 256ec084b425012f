"""`/classify`: what a router makes of a text, and where it would send it."""

from typing import Annotated, ClassVar

from fastapi import APIRouter
from pydantic import Field

from app.api.inputs import Body, Fingerprint, Models, Some
from app.api.replies import Json, provenance
from app.messages import ClassifyRequest, Target

router = APIRouter(tags=["Routing"])


class ClassifyBody(Body):
    unsupported: ClassVar = {"history": [[]], "features": [[]]}

    model: str
    input: str | Annotated[Some[str], Field(max_length=2048)]
    truncate: bool = False


@router.post("/classify")
async def classify(body: ClassifyBody, models: Models, pinned: Fingerprint = None) -> Json:
    texts = [body.input] if isinstance(body.input, str) else body.input
    result, decisions = await models.classify(
        ClassifyRequest(Target(body.model, pinned), texts, body.truncate)
    )
    data = [
        {"index": index, "label": d.label, "probs": probs, "confident": d.confident, "route": d.route}
        for index, (d, probs) in enumerate(zip(decisions, result.probs.tolist(), strict=True))
    ]
    return Json({"labels": result.labels, "data": data}, headers=provenance(result.fingerprint))
