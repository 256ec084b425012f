"""Health, readiness and status. They tell what the ingress already knows, and never wait on a model."""

from dataclasses import asdict, fields
from typing import Any

from fastapi import APIRouter

from app.api.admission import Gate
from app.api.inputs import Models
from app.api.replies import Json
from app.messages import ModelInfo

router = APIRouter(tags=["Status"])


@router.get("/health")
async def health(models: Models) -> Json:
    name = models.first_embedder
    if name is None or (info := models.gates[name].state.info) is None:
        return Json({"status": "ok"})
    embedder = {"model": name, "device": info.device, "max_len": info.max_length, "dim": info.dim}
    return Json({"status": "ok"} | embedder)


@router.get("/ready")
async def ready(models: Models) -> Json:
    phases = {name: gate.state.phase for name, gate in models.gates.items()}
    is_ready = all(phase in ("ready", "sleeping") for phase in phases.values())
    return Json({"ready": is_ready, "models": phases}, 200 if is_ready else 503)


@router.get("/status")
async def status(models: Models) -> Json:
    described = {
        name: {"kind": model.kind, "source": model.source} | _describe(models.gates[name])
        for name, model in models.config.models.items()
    }
    return Json({"models": described})


def _describe(gate: Gate) -> dict[str, Any]:
    state = gate.state
    info = asdict(state.info) if state.info else dict.fromkeys(field.name for field in fields(ModelInfo))
    return {
        "state": state.phase,
        "replicas": state.replicas,
        "running": gate.running,
        "queued": gate.queued,
        "load_seconds": state.load_seconds,
        "load_error": state.error,
        **info,
        "engine": state.stats,
    }
