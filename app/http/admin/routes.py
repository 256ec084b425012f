"""The routes that load adapters and models, and change settings. Each answers once every replica has it."""

from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends
from pydantic import Field, PositiveInt

from app.config import Name, PowerPercent, SystemPrompt, nearest
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch
from app.gateway.gateway import Gateway
from app.gateway.rollout import Rollout
from app.http.admin.replies import PathName, changed
from app.http.guard import require_admin
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.protocol.objects import RequestBody
from app.registry.catalog import AdapterEntry
from app.registry.changes import RegisterAdapter, SetLoaded, SetPower, SetRouting, UnregisterAdapter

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


class LoadModelRequest(RequestBody):
    """A model to load or unload."""

    model: Name


def choose_base(gateway: Gateway, adapter: str, base_model: str | None) -> str:
    """Return an adapter's generator: the one that a request names, its present one, or the only one."""
    generators = list(gateway.config.generators)
    base = (
        base_model or gateway.view.catalog.base_of(adapter) or (generators[0] if len(generators) == 1 else "")
    )
    if base not in generators:
        raise InvalidRequest(f"'base_model' must be one of the generators: {generators}.", "base_model")
    return base


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadLoRAAdapterRequest, gateway: GatewayDep) -> Json:
    """Add or replace an adapter. A replica loads it first, so one that cannot be served replaces nothing."""
    name, previous = body.lora_name, gateway.view.catalog.adapters.get(body.lora_name)
    base = choose_base(gateway, name, body.base_model)
    kept = {key: getattr(previous, key, None) for key in ("system_prompt", "max_concurrent_requests")}
    settings: dict[str, Any] = kept | body.model_dump(include=set(kept), exclude_unset=True)
    settings["ignore_base_mismatch"] = body.ignore_base_mismatch
    adapter = await gateway.registry.inspect(AdapterEntry(base, body.lora_path, "route", **settings))
    try:
        await Rollout(gateway, name).try_adapter(adapter.files)
    except (LoadError, ModelIdentityMismatch) as error:
        raise InvalidRequest(error.message, "lora_path") from None
    await gateway.registry.change(RegisterAdapter(name, adapter, body.load_inplace))
    return changed(
        gateway, {"lora_name": name, "base_model": base, "fingerprint": gateway.view.fingerprint(name)}
    )


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadLoRAAdapterRequest, gateway: GatewayDep) -> Json:
    await gateway.registry.change(UnregisterAdapter(body.lora_name))
    return changed(gateway, {"lora_name": body.lora_name})


@router.patch("/v1/routers/{name:path}")
async def change_routing(name: PathName, body: UpdateRouterRequest, gateway: GatewayDep) -> Json:
    """Change a router's routes or threshold. Each key that is given replaces the router's."""
    labels = info.labels if name in gateway.config.routers and (info := gateway.view.info(name)) else ()
    if labels and (unknown := [label for label in body.routes or {} if label not in labels]):
        label = unknown[0][:100]
        raise InvalidRequest(f"{label!r} is no label (did you mean {nearest(label, labels)!r}?).", "routes")
    await gateway.registry.change(SetRouting(name, body.model_dump(exclude_unset=True)))
    return changed(gateway, dict(gateway.view.routing(name) or {}))


@router.delete("/v1/routers/{name:path}")
async def reset_routing(name: PathName, gateway: GatewayDep) -> Json:
    """Go back to the config's routes and threshold."""
    await gateway.registry.change(SetRouting(name, None))
    return changed(gateway, {"name": name})


@router.put("/v1/generators/{name:path}/power")
async def set_power(name: PathName, body: SetPowerRequest, gateway: GatewayDep) -> Json:
    """Change the share of time that a generator may compute. Running requests go on at the new pace."""
    await gateway.registry.change(SetPower(name, body.power_percent))
    return changed(gateway, {"name": name, "power_percent": body.power_percent})


@router.delete("/v1/generators/{name:path}/power")
async def reset_power(name: PathName, gateway: GatewayDep) -> Json:
    """Go back to the config's `power_percent`."""
    await gateway.registry.change(SetPower(name, None))
    return changed(gateway, {"name": name, "power_percent": gateway.config.generators[name].power_percent})


@router.post("/v1/load_model")
async def load_model(body: LoadModelRequest, gateway: GatewayDep) -> Json:
    """Load a model, or load it again from its source. `/status` shows how that goes."""
    return await _set_loaded(gateway, body.model, loaded=True)


@router.post("/v1/unload_model")
async def unload_model(body: LoadModelRequest, gateway: GatewayDep) -> Json:
    """Unload a model, once its running requests have finished."""
    return await _set_loaded(gateway, body.model, loaded=False)


async def _set_loaded(gateway: GatewayDep, model: str, loaded: bool) -> Json:
    await gateway.registry.change(SetLoaded(model, loaded))
    return changed(gateway, {"model": model, "state": gateway.view.states[model].phase})
