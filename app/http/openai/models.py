"""OpenAI's list of models. An adapter is a model with a `parent`, and an alias one with `targets`."""

import time
from typing import Any

from fastapi import APIRouter

from app.gateway.directory import Directory
from app.http.inputs import Models
from app.http.replies import Json
from app.messages import Target

router = APIRouter(tags=["OpenAI"])
_STARTED = int(time.time())


@router.get("/v1/models")
async def list_models(models: Models) -> Json:
    directory = models.directory
    return Json({"object": "list", "data": [_card(directory, name) for name in directory.names]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, models: Models) -> Json:
    await models.resolve(Target(name))
    return Json(_card(models.directory, name))


def _card(directory: Directory, name: str) -> dict[str, Any]:
    card = {"id": name, "object": "model", "created": _STARTED, "owned_by": "roundhouse", "parent": None}
    if targets := directory.catalog.aliases.get(name):
        return card | {"kind": "alias", "max_model_len": None, "fingerprint": None, "targets": targets}
    owner, info = directory.owner(name), directory.info(name)
    return card | {
        "parent": None if owner == name else owner,
        "kind": directory.config.models[owner].kind,
        "max_model_len": info and info.max_length,
        "fingerprint": directory.fingerprint(name),
    }
