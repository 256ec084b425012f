"""The routes for health, readiness, status and metrics. None of them ever waits on a model."""

from typing import Annotated

from fastapi import APIRouter, Response

from app.admin.metrics import Metrics
from app.http.inputs import GatewayDep, StatusDep, inject
from app.http.replies import Json

router = APIRouter(tags=["Status"])


@router.get("/health")
async def health(gateway: GatewayDep) -> Json:
    name = gateway.first_of_kind("embedder")
    if name is None or (info := gateway.describe(name).info) is None:
        return Json({"status": "ok"})
    embedder = {"model": name, "device": info.device, "max_len": info.max_length, "dim": info.dim}
    return Json({"status": "ok"} | embedder)


@router.get("/ready")
async def ready(status: StatusDep) -> Json:
    readiness = status.readiness()
    return Json(readiness, 200 if readiness["ready"] else 503)


@router.get("/status")
async def status(status: StatusDep) -> Json:
    """Describe the models. A key that is limited to some sees those, and its adapters' generators."""
    return Json(status.describe())


@router.get("/metrics")
async def metrics(metrics: Annotated[Metrics, inject(Metrics)]) -> Response:
    return Response(await metrics.render(), media_type="text/plain; version=0.0.4")
