"""The routes that add, change, load and remove models."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from app.config import Name
from app.http.admin.inputs import EtagQuery, ModelsDep, PathName
from app.http.guard import require_admin
from app.http.replies import Json
from app.protocol.objects import RequestBody

router = APIRouter(tags=["Models"], dependencies=[Depends(require_admin)])


class LoadModelRequest(RequestBody):
    """A model to load or unload."""

    model: Name


@router.get("/v1/config")
async def get_config(models: ModelsDep) -> Json:
    """Return the server's config, with the live changes to its models."""
    return Json(models.config())


@router.put("/v1/models/{name:path}")
async def put_model(
    name: PathName,
    body: dict[str, Any],
    models: ModelsDep,
    etag: EtagQuery = None,
    dry_run: Annotated[bool, Query(description="Only check the body, and list the changes.")] = False,
) -> Json:
    """Add or replace a model. The body is its config, with Ray's keys under an optional `deployment`.

    This returns once the model serves, or fails and changes nothing. The old version serves until then.
    """
    return Json(await models.put(name, body, etag, dry_run))


@router.delete("/v1/models/{name:path}")
async def delete_model(name: PathName, models: ModelsDep, etag: EtagQuery = None) -> Json:
    """Remove a model. Its running requests finish, and the versions that were pushed to it are kept."""
    return Json(await models.delete(name, etag))


@router.post("/v1/load_model")
async def load_model(body: LoadModelRequest, models: ModelsDep) -> Json:
    """Load a model, or load it again from its source. If that fails, what was serving goes on."""
    return Json(await models.set_loaded(body.model, loaded=True))


@router.post("/v1/unload_model")
async def unload_model(body: LoadModelRequest, models: ModelsDep) -> Json:
    """Stop a model's replicas, once their running requests have finished."""
    return Json(await models.set_loaded(body.model, loaded=False))
