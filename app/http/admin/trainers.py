"""The routes of vLLM that reinforcement learning trainers call, besides those that load adapters."""

from importlib.metadata import version
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query

from app.admin.trainers import Trainers
from app.http.guard import require_admin
from app.http.inputs import inject
from app.http.replies import Json
from app.registry.catalog import PauseMode

router = APIRouter(tags=["Trainers"])

TrainersDep = Annotated[Trainers, inject(Trainers)]
GeneratorQuery = Annotated[str | None, Query(description="A generator. The default is all of them.")]
_ADMIN_ONLY = [Depends(require_admin)]


@router.get("/version")
async def get_version() -> Json:
    """Return Roundhouse's version."""
    return Json({"version": version("roundhouse-serve")})


@router.get("/server_info")
async def server_info(
    trainers: TrainersDep, model: str | None = None, config_format: Literal["json", "text"] = "json"
) -> Json:
    """Describe a generator, by default the first, as vLLM describes its config."""
    config = trainers.server_info(model)
    return Json({"vllm_config": config if config_format == "json" else str(config)})


@router.get("/is_paused")
async def is_paused(trainers: TrainersDep, model: GeneratorQuery = None) -> Json:
    return Json({"is_paused": trainers.is_paused(model)})


@router.post("/pause", dependencies=_ADMIN_ONLY)
async def pause(
    trainers: TrainersDep,
    model: GeneratorQuery = None,
    mode: Annotated[PauseMode, Query(description="Running generations fail, finish or are held.")] = "abort",
    wait_for_inflight_requests: Annotated[bool, Query(description="The same as `mode=wait`.")] = False,
    clear_cache: bool = True,
    timeout_s: Annotated[float, Query(gt=0, le=3600, description="After this, it resumes by itself.")] = 60,
) -> Json:
    """Hold new generations until `/resume`. Adapters can be loaded meanwhile."""
    reply = await trainers.pause(model, "wait" if wait_for_inflight_requests else mode, timeout_s)
    if clear_cache:
        await trainers.reset_prefix_cache(model)
    return Json(reply)


@router.post("/resume", dependencies=_ADMIN_ONLY)
async def resume(trainers: TrainersDep, model: GeneratorQuery = None) -> Json:
    return Json(await trainers.resume(model))


@router.post("/reset_prefix_cache", dependencies=_ADMIN_ONLY)
async def reset_prefix_cache(trainers: TrainersDep, model: GeneratorQuery = None) -> Json:
    """Make later requests miss all that is cached. New weights never need this."""
    return Json(await trainers.reset_prefix_cache(model))
