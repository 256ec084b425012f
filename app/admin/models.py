"""Adds, changes and removes models on a running server."""

from app.admin.service import AdminService, Reply
from app.config.spec import Body
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch
from app.messages import LoadAdapterRequest, Target
from app.registry.changes import SetLoaded, SetModel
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

    async def _try_adapters(self, plan: ModelPlan) -> None:
        for name, adapter in plan.new_adapters.items():
            try:
                await self._gateway.trial_load(
                    adapter.base, LoadAdapterRequest(Target(name, None, adapter.files))
                )
            except (LoadError, ModelIdentityMismatch) as error:
                raise InvalidRequest(f"adapters.{name}: {error.message}", "adapters") from None
