"""Health, readiness, status and metrics. None of them ever waits on a model."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict, fields
from itertools import chain, groupby
from typing import Any

from fastapi import APIRouter, Response

from app.config import Routing
from app.gateway.gateway import Gateway
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.messages import AdapterState, ModelInfo
from app.metrics import Labels, Meter, SampleKey, to_prometheus
from app.registry.catalog import AdapterEntry
from app.registry.context import current_request
from app.registry.state import ModelState

router = APIRouter(tags=["Status"])
_MODEL_LABELS = ("model", "router", "alias", "target")
_SERIES_PER_PIECE, _PAUSE_S = 10, 0.001
_ENGINE_GAUGES = {
    "running": "batch_size",
    "kv_blocks_used": "kv_blocks_used",
    "kv_blocks_total": "kv_blocks",
    "expert_bytes": "expert_bytes",
    "adapter_bytes": "adapter_bytes",
}


@router.get("/health")
async def health(gateway: GatewayDep) -> Json:
    name = gateway.view.first_of_kind("embedder")
    if name is None or (info := gateway.view.info(name)) is None:
        return Json({"status": "ok"})
    embedder = {"model": name, "device": info.device, "max_len": info.max_length, "dim": info.dim}
    return Json({"status": "ok"} | embedder)


@router.get("/ready")
async def ready(gateway: GatewayDep) -> Json:
    phases = {name: state.phase for name, state in gateway.view.states.items()}
    is_ready = gateway.view.is_ready
    return Json({"ready": is_ready, "models": phases}, 200 if is_ready else 503)


@router.get("/status")
async def status(gateway: GatewayDep) -> Json:
    """Describe the models. A key that is limited to some sees those, and its adapters' generators."""
    view, catalog = gateway.view, gateway.view.catalog
    caller, names = current_request().caller, view.names
    owners = {view.deployment_of(name) for name in names if name not in catalog.aliases}
    described = {name: _describe(gateway, name) for name in view.states if name in owners}
    rest = {
        "aliases": {name: targets for name, targets in catalog.aliases.items() if caller.may_use(name)},
        "warnings": () if caller.key else list(filter(None, [*catalog.warnings, view.not_lasting])),
        "allowed_models": names if caller.key and caller.key.models is not None else None,
        "persistent": not view.not_lasting,
        "ingress_replicas": view.ingress_replicas,
        "stopping": view.draining,
    }
    return Json({"models": described} | rest)


@router.get("/metrics")
async def metrics(gateway: GatewayDep) -> Response:
    meter = Meter()
    samples = await gateway.registry.metrics()
    for name, state in gateway.view.states.items():
        running, queued = gateway.view.total_requests(name, gateway.request_counts())
        gauges = {"replicas": state.replicas, "failed": state.phase == "failed"}
        gauges |= {"running_requests": running, "queued_requests": queued}
        gauges |= {
            family: state.stats[stat] for stat, family in _ENGINE_GAUGES.items() if stat in state.stats
        }
        for family, value in gauges.items():
            meter.add(family, value, model=name)
    text = b"".join([piece async for piece in _render(chain(samples.items(), meter.samples.items()))])
    return Response(text, media_type="text/plain; version=0.0.4")


async def _render(samples: Iterable[tuple[SampleKey, float]]) -> AsyncIterator[bytes]:
    """Yield the samples that the caller may see as text, and pause between pieces for other requests.

    With a thousand adapters in use, the whole takes about a second.
    """
    series = defaultdict[tuple[str, Labels], dict[SampleKey, float]](dict)
    for key, value in samples:
        series[key[:2]][key] = value
    may_use = current_request().caller.may_use
    visible = [
        key for key in series if all(may_use(name) for label, name in key[1] if label in _MODEL_LABELS)
    ]
    for _, group in groupby(sorted(visible), key=lambda key: key[0]):
        keys = list(group)
        for start in range(0, len(keys), _SERIES_PER_PIECE):
            text = to_prometheus(
                dict(chain(*(series[key].items() for key in keys[start : start + _SERIES_PER_PIECE])))
            )
            if start:
                await asyncio.sleep(_PAUSE_S)
            yield text.split(b"\n", 2)[2] if start else text  # a family has its HELP and TYPE lines once


def _describe(gateway: Gateway, name: str) -> dict[str, Any]:
    view = gateway.view
    config, state, routing = view.config.models[name], view.states[name], view.routing(name)
    running, queued = view.total_requests(name, gateway.request_counts())
    info = asdict(state.info) if state.info else dict.fromkeys(field.name for field in fields(ModelInfo))
    may_use = current_request().caller.may_use
    adapters = {
        key: each for key, each in view.catalog.adapters.items() if each.base == name and may_use(key)
    }
    return {
        "kind": config.kind,
        "source": view.catalog.router_folders.get(name, config.source),
        "state": state.phase,
        "replicas": state.replicas,
        "running": running,
        "queued": queued,
        "load_seconds": state.load_seconds,
        "load_error": state.error,
        "missing_layers": gateway.admission[name].missing_layers,
        **info,
        "adapters": {key: view.fingerprint(key) for key in adapters},
        "adapter_states": {key: _describe_adapter(adapter, state) for key, adapter in adapters.items()},
        "adapters_without_current": [
            key
            for key, history in view.catalog.histories.items()
            if history.base == name and history.current is None and may_use(key)
        ],
        "routing": routing and routing.model_dump(include=set(Routing.model_fields), exclude_defaults=True),
        "logs_decisions": bool(getattr(config, "decision_log", None)),
        "power_percent": view.catalog.power_percents.get(name),
        "engine": state.stats | _expert_hit_rate(state.stats),
    }


def _expert_hit_rate(stats: dict[str, int]) -> dict[str, float]:
    uses = stats.get("expert_hits", 0) + stats.get("expert_misses", 0)
    return {"expert_hit_rate": round(stats["expert_hits"] / uses, 4)} if uses else {}


def _describe_adapter(adapter: AdapterEntry, model: ModelState) -> dict[str, Any]:
    is_lost = adapter.origin == "push" and adapter.error
    absent = AdapterState("unloaded" if adapter.digest and not is_lost else "failed")
    state = model.adapters.get(adapter.digest or "", absent)
    return {
        "state": state.phase,
        "note": adapter.error or state.note,
        "source": adapter.source,
        "origin": adapter.origin,
    }
