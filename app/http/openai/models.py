"""OpenAI's model list. An adapter is listed as a model with a `parent`, and an alias with `targets`."""

import time
from typing import Any

from fastapi import APIRouter

from app.http.inputs import GatewayDep, StatusDep
from app.http.replies import Json
from app.messages import Target

router = APIRouter(tags=["OpenAI"])
_START_TIME = int(time.time())


@router.get("/v1/models")
async def list_models(status: StatusDep) -> Json:
    """List every model, adapter and alias that the caller may use."""
    return Json({"object": "list", "data": [_model_card(*each) for each in status.summaries().items()]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, gateway: GatewayDep, status: StatusDep) -> Json:
    """Describe one model, adapter or alias."""
    await gateway.resolve(Target(name))
    return Json(_model_card(name, status.summary(name)))


def _model_card(name: str, summary: dict[str, Any]) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _START_TIME, "owned_by": "roundhouse"} | summary
