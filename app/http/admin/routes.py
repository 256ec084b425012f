"""The routes that change the server. Each answers once its change is saved and has spread."""

from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, Path
from pydantic import Field, PositiveInt

from app.config import NAME_PATTERN, Name, SystemPrompt, Weights, nearest
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch
from app.http.inputs import Body, Models
from app.http.keys import require_admin
from app.http.replies import Json
from app.messages import Target
from app.registry.catalog import Adapter, Register, SetAlias, SetLoaded, SetRouting, Unregister

router = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])
PathName = Annotated[str, Path(pattern=NAME_PATTERN)]


class LoadAdapterBody(Body):
    lora_name: Name
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
    base_model: Name | None = None
    system_prompt: SystemPrompt | None = None
    max_concurrent_requests: PositiveInt | None = None


class UnloadAdapterBody(Body):
    harmless: ClassVar = frozenset({"lora_int_id", "lora_path", "base_model"})

    lora_name: Name


class AliasBody(Body):
    targets: Weights


class RoutingBody(Body):
    """The keys are those of a router in the config."""

    routes: dict[str, Any] | None = None
    default: str | dict[str, Any] | None = None
    min_confidence: float | None = None


class ModelBody(Body):
    model: Name


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadAdapterBody, models: Models) -> Json:
    """A replica loads it first, so an adapter that cannot be served replaces nothing."""
    name, before = body.lora_name, models.directory.catalog.adapters.get(body.lora_name)
    generators = list(models.config.generators)
    base = body.base_model or (before.base if before else generators[0] if len(generators) == 1 else None)
    if base not in generators:
        raise InvalidRequest(f"'base_model' must be one of the generators: {generators}.", "base_model")
    kept = {key: getattr(before, key, None) for key in ("system_prompt", "max_concurrent_requests")}
    settings = kept | body.model_dump(include=set(kept), exclude_unset=True)
    adapter = await models.registrar.inspect(Adapter(base, body.lora_path, "route", **settings))
    try:
        await models.try_adapter(Target(name, adapter=adapter.files))
    except (LoadError, ModelIdentityMismatch) as error:
        raise InvalidRequest(error.message, "lora_path") from None
    await models.registrar.change(Register(name, adapter, body.load_inplace))
    return Json({"lora_name": name, "base_model": base, "fingerprint": models.directory.fingerprint(name)})


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadAdapterBody, models: Models) -> Json:
    await models.registrar.change(Unregister(body.lora_name))
    return Json({"lora_name": body.lora_name})


@router.put("/v1/aliases/{name}")
async def set_alias(name: PathName, body: AliasBody, models: Models) -> Json:
    await models.registrar.change(SetAlias(name, body.targets))
    return Json({"name": name, "targets": body.targets})


@router.delete("/v1/aliases/{name}")
async def remove_alias(name: PathName, models: Models) -> Json:
    await models.registrar.change(SetAlias(name, None))
    return Json({"name": name})


@router.patch("/v1/routers/{name}")
async def change_routing(name: PathName, body: RoutingBody, models: Models) -> Json:
    """Each key that is given replaces the router's."""
    labels = info.labels if name in models.config.routers and (info := models.directory.info(name)) else ()
    if labels and (unknown := [label for label in body.routes or {} if label not in labels]):
        label = unknown[0][:100]
        raise InvalidRequest(f"{label!r} is no label (did you mean {nearest(label, labels)!r}?).", "routes")
    await models.registrar.change(SetRouting(name, body.model_dump(exclude_unset=True)))
    return Json(models.directory.routing(name))


@router.delete("/v1/routers/{name}")
async def reset_routing(name: PathName, models: Models) -> Json:
    """Go back to the config's routes and threshold."""
    await models.registrar.change(SetRouting(name, None))
    return Json({"name": name})


@router.post("/v1/load_model")
async def load_model(body: ModelBody, models: Models) -> Json:
    """Load a model, or load it again from its source. `/status` shows how that goes."""
    return await _set_loaded(models, body.model, loaded=True)


@router.post("/v1/unload_model")
async def unload_model(body: ModelBody, models: Models) -> Json:
    """Its running requests finish first."""
    return await _set_loaded(models, body.model, loaded=False)


async def _set_loaded(models: Models, model: str, loaded: bool) -> Json:
    await models.registrar.change(SetLoaded(model, loaded))
    return Json({"model": model, "state": models.directory.gates[model].state.phase})
