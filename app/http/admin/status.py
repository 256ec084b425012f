"""Health, readiness, status and metrics. None of them ever waits on a model."""

from dataclasses import asdict, fields
from typing import Any

from fastapi import APIRouter, Response

from app.config import Routing
from app.gateway.backend import ModelState
from app.gateway.directory import Directory
from app.http.inputs import Models
from app.http.replies import Json
from app.messages import AdapterState, ModelInfo
from app.metrics import Meter, expose
from app.registry.catalog import Adapter

router = APIRouter(tags=["Status"])
_ENGINE_GAUGES = {
    "running": "batch_size",
    "kv_blocks_used": "kv_blocks_used",
    "kv_blocks_total": "kv_blocks",
    "adapter_bytes": "adapter_bytes",
}


@router.get("/health")
async def health(models: Models) -> Json:
    name = models.directory.first_embedder
    if name is None or (info := models.directory.info(name)) is None:
        return Json({"status": "ok"})
    embedder = {"model": name, "device": info.device, "max_len": info.max_length, "dim": info.dim}
    return Json({"status": "ok"} | embedder)


@router.get("/ready")
async def ready(models: Models) -> Json:
    phases = {name: gate.state.phase for name, gate in models.directory.gates.items()}
    is_ready = not (models.directory.draining or {"loading", "failed"} & set(phases.values()))
    return Json({"ready": is_ready, "models": phases}, 200 if is_ready else 503)


@router.get("/status")
async def status(models: Models) -> Json:
    directory, catalog = models.directory, models.directory.catalog
    described = {name: _describe(directory, name) for name in models.config.models}
    rest = {"aliases": catalog.aliases, "warnings": catalog.warnings, "ingress_replicas": directory.peers}
    return Json({"models": described} | rest)


@router.get("/metrics")
async def metrics(models: Models) -> Response:
    meter = Meter()
    meter.merge(await models.registrar.tallies())
    for name, gate in models.directory.gates.items():
        state, (running, queued) = gate.state, models.directory.load(name)
        gauges = {"replicas": state.replicas, "failed": state.phase == "failed"}
        gauges |= {"running_requests": running, "queued_requests": queued}
        gauges |= {
            family: state.stats[stat] for stat, family in _ENGINE_GAUGES.items() if stat in state.stats
        }
        for family, value in gauges.items():
            meter.add(family, value, model=name)
    return Response(expose(meter.tallies), media_type="text/plain; version=0.0.4")


def _describe(directory: Directory, name: str) -> dict[str, Any]:
    config, gate = directory.config.models[name], directory.gates[name]
    state, routing = gate.state, directory.routing(name)
    running, queued = directory.load(name)
    info = asdict(state.info) if state.info else dict.fromkeys(field.name for field in fields(ModelInfo))
    adapters = {key: adapter for key, adapter in directory.catalog.adapters.items() if adapter.base == name}
    return {
        "kind": config.kind,
        "source": config.source,
        "state": state.phase,
        "replicas": state.replicas,
        "running": running,
        "queued": queued,
        "load_seconds": state.load_seconds,
        "load_error": state.error,
        "missing_layers": gate.missing_layers,
        **info,
        "adapters": {key: directory.fingerprint(key) for key in adapters},
        "adapter_states": {key: _describe_adapter(adapter, state) for key, adapter in adapters.items()},
        "routing": routing and routing.model_dump(include=set(Routing.model_fields), exclude_defaults=True),
        "engine": state.stats,
    }


def _describe_adapter(adapter: Adapter, model: ModelState) -> dict[str, Any]:
    absent = AdapterState("unloaded" if adapter.digest else "failed")
    state = model.adapters.get(adapter.digest or "", absent)
    return {
        "state": state.phase,
        "note": adapter.error or state.note,
        "source": adapter.source,
        "origin": adapter.origin,
    }
