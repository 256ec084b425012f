"""Aliases: how each splits its requests, and how each target is doing."""

from app.admin.service import AdminService, Reply
from app.gateway.metering import REFUSED
from app.metrics import MetricSamples, select, summarize
from app.registry.etags import alias_etag

_NO_FAULT_OF_THE_TARGET = ("ok", "cancelled", REFUSED)


class Aliases(AdminService):
    async def describe(self) -> list[Reply]:
        """List the aliases, with each target's traffic since the split last changed."""
        samples = await self._registry.metrics()
        return [
            {
                "name": alias,
                "etag": alias_etag(self._view.catalog, alias),
                "targets": [
                    {"model": target, "weight": weight, "share": weight / sum(weights.values())}
                    | _traffic(samples, alias=alias, target=target)
                    for target, weight in weights.items()
                ],
            }
            for alias, weights in self._view.catalog.aliases.items()
        ]


def _traffic(samples: MetricSamples, **labels: str) -> Reply:
    requests = select(samples, "alias_requests", **labels)
    fine = sum(
        sum(select(requests, "alias_requests", outcome=each).values()) for each in _NO_FAULT_OF_THE_TARGET
    )
    mean, p95 = summarize(select(samples, "alias_request_seconds", **labels), 0.95)
    total = sum(requests.values())
    return {"requests": int(total), "errors": int(total - fine), "mean_seconds": mean, "p95_seconds": p95}
