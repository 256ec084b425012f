"""Adds, changes and removes models on a running server."""

from typing import Any

from app.admin.service import AdminService, Reply
from app.config import nearest
from app.config.spec import Body
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch
from app.messages import LoadAdapterRequest, Target
from app.registry.changes import SetLoaded, SetModel, SetPower, SetRouting
from app.registry.etags import model_etag
from app.registry.state import ModelPlan


class Models(AdminService):
    def config(self) -> Reply:
        """Return the config that the server has now, with each model in the form that `put` takes."""
        catalog = self._view.catalog
        models = {
            name: {
                "config": spec.public_body,
                "origin": "live" if name in catalog.live_models else "config",
                "etag": model_etag(catalog, name),
            }
            for name, spec in catalog.specs.items()
        }
        return {
            "models": models,
            "removed": catalog.removed_models,
            "aliases": catalog.aliases,
            "settings": self._view.config.model_dump(mode="json", exclude={"models", "aliases"}),
        }

    async def put(self, name: str, body: Body, etag: str | None, dry_run: bool) -> Reply:
        """Add or replace a model, and return once it serves. If this raises, nothing has changed."""
        plan = await self._registry.plan_model(name, body, etag)
        reply = {"name": name, "action": plan.action, "changes": plan.differences}
        if dry_run:
            return reply | {"warning": " ".join(plan.warnings) or None}
        if plan.action == "updated":  # otherwise the new deployment tries them
            await self._try_adapters(plan)
        if plan.action != "unchanged":
            await self._registry.change(plan.change)
        fingerprint = self._view.fingerprint(name) if name in self._view.states else None
        return self._changed(reply | {"fingerprint": fingerprint}, *plan.warnings)

    async def delete(self, name: str, etag: str | None) -> Reply:
        before = self._view.catalog.warnings
        await self._registry.change(SetModel(name, None, etag=etag))
        warnings = (warning for warning in self._view.catalog.warnings if warning not in before)
        return self._changed({"id": name, "object": "model", "deleted": True}, *warnings)

    async def set_loaded(self, model: str, loaded: bool) -> Reply:
        await self._registry.change(SetLoaded(model, loaded))
        return self._changed({"model": model, "state": self._view.states[model].phase})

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

    async def _try_adapters(self, plan: ModelPlan) -> None:
        for name, adapter in plan.new_adapters.items():
            try:
                await self._gateway.trial_load(
                    adapter.base, LoadAdapterRequest(Target(name, None, adapter.files))
                )
            except (LoadError, ModelIdentityMismatch) as error:
                raise InvalidRequest(f"adapters.{name}: {error.message}", "adapters") from None
