"""The routes for teams' keys, and for what each key has used."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import Field

from app.admin.keys import Keys
from app.config import Name, TargetName
from app.http.admin.inputs import EtagQuery, PathName
from app.http.admin.unknown_input import refuse_unknown_input
from app.http.guard import require_admin
from app.http.inputs import inject
from app.http.replies import Json
from app.protocol.objects import FailFastList, RequestBody
from app.registry.changes import RevokeKey
from app.registry.request_record import MAX_RECENT

router = APIRouter(tags=["Teams"])
_ADMIN_ONLY = [Depends(require_admin)]
KeysDep = Annotated[Keys, inject(Keys)]
Rate = Annotated[int, Field(gt=0, le=10**12)]


class CreateKeyRequest(RequestBody):
    """A team's key and its limits. A limit that is left out does not apply."""

    name: Name
    models: Annotated[FailFastList[TargetName], Field(max_length=4096)] | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None


@router.post("/v1/keys", dependencies=_ADMIN_ONLY)
async def create_key(body: CreateKeyRequest, keys: KeysDep) -> Json:
    """Create a key, which is shown only in this reply. Once a key exists, every request needs one."""
    return Json(await keys.create(body.name, body.models, body.requests_per_minute, body.tokens_per_minute))


@router.get("/v1/keys", dependencies=_ADMIN_ONLY)
async def list_keys(keys: KeysDep) -> Json:
    """List the keys, revoked ones included."""
    return Json({"object": "list", "data": keys.describe()})


@router.delete("/v1/keys/{name:path}", dependencies=_ADMIN_ONLY)
async def revoke_key(
    name: PathName,
    keys: KeysDep,
    purge: Annotated[bool, Query(description="Also remove the key from the list.")] = False,
    etag: EtagQuery = None,
) -> Json:
    """Revoke a key. Its open requests and its batches end too."""
    return Json(await keys.apply(RevokeKey(name, purge, etag=etag), {"name": name, "revoked": True}))


@router.get("/v1/usage", dependencies=[Depends(refuse_unknown_input)])
async def usage(
    keys: KeysDep,
    since: date | None = None,
    until: date | None = None,
    key: str | None = None,
    model: str | None = None,
) -> Json:
    """Return the requests and tokens of each key, model and day in UTC. Only the admin sees others' keys."""
    return Json(
        {"object": "list", "data": await keys.usage(since or date.min, until or date.max, key, model)}
    )


@router.get("/v1/requests", dependencies=[Depends(refuse_unknown_input)])
async def recent_requests(
    keys: KeysDep,
    name: Annotated[str | None, Query(description="A request's id, or a name on its route.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_RECENT)] = 100,
) -> Json:
    """List the records of the last requests to models, newest first. Only the admin sees others' keys."""
    return Json({"object": "list", "data": await keys.recent_requests(name, limit)})
