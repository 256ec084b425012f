"""The routes for aliases: how each splits its requests, and how each target is doing."""

from typing import Any

from fastapi import APIRouter, Depends

from app.config import Weights
from app.gateway.metering import REFUSED
from app.http.admin.replies import EtagQuery, PathName, changed
from app.http.guard import require_admin
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.metrics import MetricSamples, select, summarize
from app.protocol.objects import RequestBody
from app.registry.changes import SetAlias
from app.registry.etags import alias_etag

router = APIRouter(tags=["Admin"], dependencies=[Depends(require_admin)])
_NO_FAULT_OF_THE_TARGET = ("ok", "cancelled", REFUSED)


class SetAliasRequest(RequestBody):
    """The models behind an alias, each with its share of the requests."""

    targets: Weights


@router.get("/v1/aliases")
async def list_aliases(gateway: GatewayDep) -> Json:
    """List the aliases, with each target's traffic, errors and latency since the split last changed."""
    samples = await gateway.registry.metrics()
    data = [
        {
            "name": alias,
            "etag": alias_etag(gateway.view.catalog, alias),
            "targets": [
                {"model": target, "weight": weight, "share": weight / sum(weights.values())}
                | _traffic(samples, alias=alias, target=target)
                for target, weight in weights.items()
            ],
        }
        for alias, weights in gateway.view.catalog.aliases.items()
    ]
    return Json({"object": "list", "data": data})


@router.put("/v1/aliases/{name:path}")
async def set_alias(
    name: PathName, body: SetAliasRequest, gateway: GatewayDep, etag: EtagQuery = None
) -> Json:
    """Add an alias, or change its split. With `etag=absent`, it only adds one."""
    await gateway.registry.change(SetAlias(name, body.targets, etag=etag))
    return changed(gateway, {"name": name, "targets": body.targets})


@router.delete("/v1/aliases/{name:path}")
async def remove_alias(name: PathName, gateway: GatewayDep, etag: EtagQuery = None) -> Json:
    await gateway.registry.change(SetAlias(name, None, etag=etag))
    return changed(gateway, {"name": name})


def _traffic(samples: MetricSamples, **labels: str) -> dict[str, Any]:
    requests = select(samples, "alias_requests", **labels)
    fine = sum(
        sum(select(requests, "alias_requests", outcome=each).values()) for each in _NO_FAULT_OF_THE_TARGET
    )
    mean, p95 = summarize(select(samples, "alias_request_seconds", **labels), 0.95)
    total = sum(requests.values())
    return {"requests": int(total), "errors": int(total - fine), "mean_seconds": mean, "p95_seconds": p95}
