"""Changes a running model: a router's routes, or a generator's power."""

from typing import Any

from app.admin.service import AdminService, Reply
from app.config import nearest
from app.errors import InvalidRequest
from app.registry.changes import SetPower, SetRouting


class Settings(AdminService):
    async def set_routing(self, name: str, keys: dict[str, Any]) -> Reply:
        """Replace some keys of a router's `Routing`, and return all of them."""
        labels = info.labels if name in self._view.config.routers and (info := self._view.info(name)) else ()
        if labels and (unknown := [label for label in keys.get("routes") or {} if label not in labels]):
            label = unknown[0][:100]
            raise InvalidRequest(
                f"{label!r} is no label (did you mean {nearest(label, labels)!r}?).", "routes"
            )
        await self._registry.change(SetRouting(name, keys))
        return self._changed(dict(self._view.routing(name) or {}))

    async def set_power(self, name: str, percent: int | None) -> Reply:
        """Set the share of time that a generator may compute. None goes back to the config's."""
        await self._registry.change(SetPower(name, percent))
        percent = percent or self._view.config.generators[name].power_percent
        return self._changed({"name": name, "power_percent": percent})
