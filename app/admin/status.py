"""Describes the server and its models, from the ingress replica's view. Nothing here waits on a model."""

from dataclasses import asdict, fields
from typing import Literal

from app.admin.service import AdminService, Reply
from app.config import Routing
from app.errors import ModelUnavailable
from app.messages import AdapterState, ModelInfo, Target
from app.registry.catalog import AdapterEntry
from app.registry.context import current_request
from app.registry.state import ModelState


class Status(AdminService):
    def readiness(self) -> Reply:
        phases = {name: state.phase for name, state in self._view.states.items()}
        return {"ready": self._view.is_ready, "models": phases}

    def activity(self, name: str) -> Literal["ready", "busy", "error"]:
        """Return whether a model or an adapter is idle, is loading or has requests, or cannot answer."""
        view = self._view
        state = view.states[owner := view.owner_of(name)]
        if not (view.is_servable(name) and (state.replicas or state.phase in ("loading", "sleeping"))):
            return "error"
        has_requests = any(view.total_requests(owner, self._gateway.request_counts()))
        return "busy" if state.phase == "loading" or has_requests else "ready"

    def check_not_failed(self, target: Target) -> None:
        """Raise if the target's adapter cannot be read, or if its model failed to load."""
        owner = self._view.owner_of(self._view.with_weights(target).model)
        if (state := self._view.states[owner]).phase == "failed" and not state.replicas:
            raise ModelUnavailable(f"Model '{owner}' failed to load: {state.error}")

    def summaries(self) -> dict[str, Reply]:
        """Return the summary of each name that the caller may use."""
        return {name: self.summary(name) for name in self._view.names}

    def summary(self, name: str) -> Reply:
        """Briefly describe a model, an adapter or an alias."""
        if targets := self._view.catalog.aliases.get(name):
            return {
                "parent": None,
                "kind": "alias",
                "max_model_len": None,
                "fingerprint": None,
                "targets": targets,
            }
        model = self._gateway.describe(name)
        return {
            "parent": None if model.owner == name else model.owner,
            "kind": model.kind,
            "max_model_len": model.info and model.info.max_length,
            "fingerprint": model.fingerprint,
        }

    def describe(self) -> Reply:
        """Describe the server, with the models that the caller may use and its adapters' base models."""
        view, catalog = self._view, self._view.catalog
        caller, names = current_request().caller, view.names
        owners = {view.owner_of(name) for name in names if name not in catalog.aliases}
        described = {name: self._describe_model(name) for name in view.states if name in owners}
        return {
            "models": described,
            "aliases": {name: targets for name, targets in catalog.aliases.items() if caller.may_use(name)},
            "warnings": () if caller.key else list(filter(None, [*catalog.warnings, view.not_lasting])),
            "allowed_models": names if caller.key and caller.key.models is not None else None,
            "persistent": not view.not_lasting,
            "ingress_replicas": view.ingress_replicas,
            "stopping": view.draining,
        }

    def _describe_model(self, name: str) -> Reply:
        view = self._view
        config, state, routing = view.config.models[name], view.states[name], view.routing(name)
        spec = view.catalog.specs.get(name)
        running, queued = view.total_requests(name, self._gateway.request_counts())
        info = asdict(state.info) if state.info else dict.fromkeys(field.name for field in fields(ModelInfo))
        may_use = current_request().caller.may_use
        adapters = {
            key: each for key, each in view.catalog.adapters.items() if each.base == name and may_use(key)
        }
        return {
            "kind": config.kind,
            "source": (spec and spec.pushed_folder) or config.source or getattr(config, "classifier", None),
            "origin": "live" if name in view.catalog.live_models else "config",
            "pending": "loading" if state.is_changing else None,
            "state": state.phase,
            "paused": bool(state.pause),
            "replicas": state.replicas,
            "running": running,
            "queued": queued,
            "load_seconds": state.load_seconds,
            "load_error": state.error,
            "missing_layers": self._gateway.queues[name].missing_layers,
            **info,
            "adapters": {key: view.fingerprint(key) for key in adapters},
            "adapter_states": {
                key: _describe_adapter(adapter, state) | {"kind": view.catalog.role(key)}
                for key, adapter in adapters.items()
            },
            "adapters_without_current": [
                key
                for key, history in view.catalog.histories.items()
                if history.base == name and history.current is None and may_use(key)
            ],
            "routing": routing
            and routing.model_dump(include=set(Routing.model_fields), exclude_defaults=True),
            "logs_decisions": bool(getattr(config, "decision_log", None)),
            "power_percent": view.catalog.power_percents.get(name),
            "engine": state.stats | _expert_hit_rate(state.stats),
        }


def _expert_hit_rate(stats: dict[str, int]) -> dict[str, float]:
    uses = stats.get("expert_hits", 0) + stats.get("expert_misses", 0)
    return {"expert_hit_rate": round(stats["expert_hits"] / uses, 4)} if uses else {}


def _describe_adapter(adapter: AdapterEntry, model: ModelState) -> Reply:
    is_lost = adapter.origin == "push" and adapter.error
    absent = AdapterState("unloaded" if adapter.digest and not is_lost else "failed")
    state = model.adapters.get(adapter.digest or "", absent)
    return {
        "state": state.phase,
        "note": adapter.error or state.note,
        "source": adapter.source,
        "origin": adapter.origin,
    }
