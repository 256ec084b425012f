"""The routes for aliases: how each splits its requests, and how each target is doing."""

from typing import Annotated

from fastapi import APIRouter, Depends

from app.admin.aliases import Aliases
from app.config import Weights
from app.http.admin.inputs import EtagQuery, PathName
from app.http.guard import require_admin
from app.http.inputs import AdminDep, inject
from app.http.replies import Json
from app.protocol.objects import RequestBody
from app.registry.changes import SetAlias

router = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])


class SetAliasRequest(RequestBody):
    """The models behind an alias, each with its share of the requests."""

    targets: Weights
    mix_vector_spaces: bool = False  # lets them be embedders whose vectors cannot be compared


@router.get("/v1/aliases")
async def list_aliases(aliases: Annotated[Aliases, inject(Aliases)]) -> Json:
    """List the aliases, with each target's traffic, errors and latency since the split last changed."""
    return Json({"object": "list", "data": await aliases.describe()})


@router.put("/v1/aliases/{name:path}")
async def set_alias(name: PathName, body: SetAliasRequest, admin: AdminDep, etag: EtagQuery = None) -> Json:
    """Add an alias, or change its split. With `etag=absent`, it only adds one."""
    change = SetAlias(name, body.targets, body.mix_vector_spaces, etag=etag)
    return Json(await admin.apply(change, {"name": name, "targets": body.targets}))


@router.delete("/v1/aliases/{name:path}")
async def remove_alias(name: PathName, admin: AdminDep, etag: EtagQuery = None) -> Json:
    return Json(await admin.apply(SetAlias(name, None, etag=etag), {"name": name}))
