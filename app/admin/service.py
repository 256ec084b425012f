"""The base class of the admin services."""

from contextlib import suppress
from typing import Any

from app.errors import ModelUnavailable
from app.gateway.gateway import Gateway
from app.registry.changes import Change
from app.registry.keys import STALE_AFTER_S

Reply = dict[str, Any]  # a JSON object


class AdminService:
    """Reads one ingress replica's view of the registry, and changes the registry. It keeps no state."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._view, self._registry = gateway, gateway.view, gateway.registry

    async def apply(self, change: Change, reply: Reply) -> Reply:
        """Make a change that the registry checks by itself, and return `reply` with its outcome."""
        await self._registry.change(change)
        return self._changed(reply)

    async def _save_records(self) -> None:
        """Save this ingress replica's records before they are read. A full disk must not prevent the read."""
        with suppress(ModelUnavailable):
            await self._gateway.records.save()

    def _changed(self, reply: Reply, *warnings: str | None) -> Reply:
        """Add to the reply to a change its warnings, and how many ingress replicas may not have it yet."""
        if unconfirmed := self._view.unconfirmed_replicas:
            warnings += (
                f"The change is saved, but {unconfirmed} of the ingress replicas did not confirm it. One "
                "that is cut off goes on as before, and stops accepting teams' keys within "
                f"{STALE_AFTER_S} s.",
            )
        warning = " ".join(filter(None, warnings)) or None
        return reply | {"unconfirmed_replicas": unconfirmed, "warning": warning}
