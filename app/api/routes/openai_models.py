"""OpenAI's list of models. An adapter is a model with a `parent`."""

import time
from typing import Any

from fastapi import APIRouter

from app.api.gateway import Gateway
from app.api.inputs import Models
from app.api.replies import Json

router = APIRouter(tags=["OpenAI"])
_STARTED = int(time.time())


@router.get("/v1/models")
async def list_models(models: Models) -> Json:
    return Json({"object": "list", "data": [_card(models, name) for name in models.owners]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, models: Models) -> Json:
    return Json(_card(models, name))


def _card(models: Gateway, name: str) -> dict[str, Any]:
    owner = models.owner(name)
    info = models.gates[owner].state.info
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "roundhouse",
        "parent": None if owner == name else owner,
        "kind": models.config.models[owner].kind,
        "max_model_len": info and info.max_length,
        "fingerprint": models.fingerprint(name),
    }
