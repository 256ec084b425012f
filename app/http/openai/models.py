"""OpenAI's model list. An adapter is listed as a model with a `parent`, and an alias with `targets`."""

import time
from typing import Any

from fastapi import APIRouter

from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.messages import Target
from app.registry.view import RegistryView

router = APIRouter(tags=["OpenAI"])
_START_TIME = int(time.time())


@router.get("/v1/models")
async def list_models(gateway: GatewayDep) -> Json:
    """List every model, adapter and alias that the caller may use."""
    view = gateway.view
    return Json({"object": "list", "data": [_model_card(view, name) for name in view.names]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, gateway: GatewayDep) -> Json:
    """Describe one model, adapter or alias."""
    await gateway.resolve(Target(name))
    return Json(_model_card(gateway.view, name))


def _model_card(view: RegistryView, name: str) -> dict[str, Any]:
    card = {"id": name, "object": "model", "created": _START_TIME, "owned_by": "roundhouse", "parent": None}
    if targets := view.catalog.aliases.get(name):
        return card | {"kind": "alias", "max_model_len": None, "fingerprint": None, "targets": targets}
    deployment, info = view.deployment_of(name), view.info(name)
    return card | {
        "parent": None if deployment == name else deployment,
        "kind": view.config.models[deployment].kind,
        "max_model_len": info and info.max_length,
        "fingerprint": view.fingerprint(name),
    }
