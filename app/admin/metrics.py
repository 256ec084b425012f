"""The server's metrics, in Prometheus's text format."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from itertools import chain, groupby

from app.admin.service import AdminService
from app.metrics import Labels, Meter, SampleKey, to_prometheus
from app.registry.context import current_request

_MODEL_LABELS = ("model", "router", "alias", "target")
_SERIES_PER_PIECE, _PAUSE_S = 10, 0.001
_ENGINE_GAUGES = {
    "running": "batch_size",
    "kv_blocks_used": "kv_blocks_used",
    "kv_blocks_total": "kv_blocks",
    "expert_bytes": "expert_bytes",
    "adapter_bytes": "adapter_bytes",
}


class Metrics(AdminService):
    async def render(self) -> bytes:
        """Return all replicas' counters and histograms, and the models' gauges as they are now."""
        meter = Meter()
        samples = await self._registry.metrics()
        for name, state in self._view.states.items():
            running, queued = self._view.total_requests(name, self._gateway.request_counts())
            gauges = {"replicas": state.replicas, "failed": state.phase == "failed"}
            gauges |= {"running_requests": running, "queued_requests": queued}
            gauges |= {
                family: state.stats[stat] for stat, family in _ENGINE_GAUGES.items() if stat in state.stats
            }
            for family, value in gauges.items():
                meter.add(family, value, model=name)
        return b"".join([piece async for piece in _render(chain(samples.items(), meter.samples.items()))])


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
