"""Health, readiness and status. They tell what the ingress already knows, and never wait on a model."""

from dataclasses import asdict, fields
from typing import Any

from fastapi import APIRouter

from app.api.backends import ModelState
from app.api.directory import Directory
from app.api.inputs import Models
from app.api.replies import Json
from app.catalog.entries import Adapter
from app.config import Routing
from app.messages import AdapterState, ModelInfo

router = APIRouter(tags=["Status"])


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
    is_ready = not {"loading", "failed"} & set(phases.values())
    return Json({"ready": is_ready, "models": phases}, 200 if is_ready else 503)


@router.get("/status")
async def status(models: Models) -> Json:
    directory, catalog = models.directory, models.directory.catalog
    described = {name: _describe(directory, name) for name in models.config.models}
    return Json({"models": described, "aliases": catalog.aliases, "warnings": catalog.warnings})


def _describe(directory: Directory, name: str) -> dict[str, Any]:
    config, gate = directory.config.models[name], directory.gates[name]
    state, routing = gate.state, directory.routing(name)
    info = asdict(state.info) if state.info else dict.fromkeys(field.name for field in fields(ModelInfo))
    adapters = {key: adapter for key, adapter in directory.catalog.adapters.items() if adapter.base == name}
    return {
        "kind": config.kind,
        "source": config.source,
        "state": state.phase,
        "replicas": state.replicas,
        "running": gate.running,
        "queued": gate.queued,
        "load_seconds": state.load_seconds,
        "load_error": state.error,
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
