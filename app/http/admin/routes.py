"""The routes for adapters, settings and backups. A change is answered once every replica has it."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, PositiveInt

from app.admin.backups import Backups
from app.config import Name, PowerPercent, SystemPrompt
from app.http.admin.inputs import ModelsDep, PathName, RolloutDep
from app.http.guard import require_admin
from app.http.inputs import inject
from app.http.replies import Json
from app.protocol.objects import RequestBody
from app.registry.changes import SetRouting, UnregisterAdapter

router = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])


class LoadLoRAAdapterRequest(RequestBody):
    """An adapter to add or replace."""

    lora_name: Name
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
    base_model: Name | None = None
    system_prompt: SystemPrompt | None = None
    max_concurrent_requests: PositiveInt | None = None
    ignore_base_mismatch: bool = False


class UnloadLoRAAdapterRequest(RequestBody):
    """An adapter to remove."""

    no_op_keys: ClassVar = frozenset({"lora_int_id", "lora_path", "base_model"})

    lora_name: Name


class UpdateRouterRequest(RequestBody):
    """New settings for a router. The keys are those of a router in the config."""

    routes: dict[str, Any] | None = None
    default: str | dict[str, Any] | None = None
    min_confidence: float | None = None


class SetPowerRequest(RequestBody):
    """The share of time that a generator may compute."""

    power_percent: PowerPercent


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadLoRAAdapterRequest, rollout: RolloutDep) -> Json:
    """Add or replace an adapter. A replica loads it first, so one that cannot be served replaces nothing."""
    settings = body.model_dump(include={"system_prompt", "max_concurrent_requests"}, exclude_unset=True)
    adapter = rollout.new_adapter(body.lora_name, body.base_model, body.ignore_base_mismatch, settings)
    return Json(await rollout.load_adapter(body.lora_name, adapter, body.lora_path, body.load_inplace))


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadLoRAAdapterRequest, rollout: RolloutDep) -> Json:
    return Json(await rollout.apply(UnregisterAdapter(body.lora_name), {"lora_name": body.lora_name}))


@router.patch("/v1/routers/{name:path}")
async def change_routing(name: PathName, body: UpdateRouterRequest, models: ModelsDep) -> Json:
    """Change a router's routes or threshold. Each key that is given replaces the router's."""
    return Json(await models.set_routing(name, body.model_dump(exclude_unset=True)))


@router.delete("/v1/routers/{name:path}")
async def reset_routing(name: PathName, models: ModelsDep) -> Json:
    """Go back to the config's routes and threshold."""
    return Json(await models.apply(SetRouting(name, None), {"name": name}))


@router.put("/v1/generators/{name:path}/power")
async def set_power(name: PathName, body: SetPowerRequest, models: ModelsDep) -> Json:
    """Change the share of time that a generator may compute. Running requests go on at the new pace."""
    return Json(await models.set_power(name, body.power_percent))


@router.delete("/v1/generators/{name:path}/power")
async def reset_power(name: PathName, models: ModelsDep) -> Json:
    """Go back to the config's `power_percent`."""
    return Json(await models.set_power(name, None))


async def _backup(backups: Annotated[Backups, inject(Backups)]) -> AsyncIterator[AsyncIterator[bytes]]:
    """A FastAPI dependency that holds a backup until its reply has ended, or its client has left."""
    async with backups.take() as pieces:
        yield pieces


@router.get("/v1/backup", response_class=Response)
async def take_backup(pieces: Annotated[AsyncIterator[bytes], Depends(_backup)]) -> Response:
    """Return all saved state as a tar file, which `roundhouse restore` reads."""
    headers = {"Cache-Control": "no-store", "Content-Disposition": 'attachment; filename="backup.tar"'}
    return StreamingResponse(pieces, headers=headers, media_type="application/x-tar")
