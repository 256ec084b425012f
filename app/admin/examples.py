"""Chooses the names and values with which example requests work on this server."""

from enum import Enum
from typing import Any

from app.admin.service import AdminService


class Slot(Enum):
    """A value that is taken from the running server. Its text completes "This server has no"."""

    CHAT_MODEL = "generator"  # which may be a remote one
    GENERATOR = "local generator"
    BASE_MODEL = "generator to add an adapter to"
    EMBEDDER = "embedder"
    SPARSE_EMBEDDER = "embedder with sparse vectors"
    RERANKER = "reranker"
    ROUTER = "router"
    ROUTER_FEATURES = "features of a router"
    ROUTER_THRESHOLD = "threshold of a router"
    ANY_ENCODER = "embedder, reranker or router"
    ANY_MODEL = "model"
    LAST_MODEL = "model to unload"
    LOGGING_ROUTER = "router with a `decision_log`"
    ADAPTER = "adapter"
    PUSHED_ADAPTER = "adapter with a pushed version"
    ADAPTER_VERSION = "current version of an adapter"
    PUSHED_ROUTER = "router with a pushed version"
    ROUTER_VERSION = "current version of a router"
    ADAPTER_BASE = "generator with an adapter"
    ADAPTER_SOURCE = "adapter to copy"


_KINDS = {
    Slot.CHAT_MODEL: ("generator", "remote"),
    Slot.GENERATOR: ("generator",),
    Slot.EMBEDDER: ("embedder",),
    Slot.RERANKER: ("reranker",),
    Slot.ROUTER: ("router",),
    Slot.ANY_ENCODER: ("embedder", "reranker", "router"),
}


class ExampleValues(AdminService):
    def fill_slots(self) -> dict[Slot, Any]:
        """Return a value for each slot that this server can fill from the names that the caller may use."""
        view, visible = self._view, self._view.names
        models = {name: view.config.models[name] for name in visible if name in view.config.models}

        def drawbacks(name: str) -> tuple[bool, ...]:
            state, is_logged = view.states[name], getattr(models[name], "decision_log", True)
            return (
                state.phase not in ("ready", "sleeping"),
                not is_logged,
                bool(state.info and state.info.features),
            )

        kinds = {
            name: models[name].kind for name in sorted(models, key=drawbacks) if not view.is_sparse(name)
        }
        adapters = {name: view.catalog.adapters[name] for name in visible if name in view.catalog.adapters}
        kinds |= {name: "generator" for name, each in adapters.items() if each.base in view.config.generators}
        values: dict[Slot, Any] = {}
        for slot, fitting in _KINDS.items():
            values[slot] = next((name for name, kind in kinds.items() if kind in fitting), None)
        values |= {Slot.ANY_MODEL: next(iter(visible), None), Slot.LAST_MODEL: next(reversed(models), None)}
        values[Slot.SPARSE_EMBEDDER] = next(filter(view.is_sparse, models), None)
        values[Slot.BASE_MODEL] = view.first_of_kind("generator")
        if adapters:
            name, adapter = next(iter(adapters.items()))
            values |= {
                Slot.ADAPTER: name,
                Slot.ADAPTER_BASE: adapter.base,
                Slot.ADAPTER_SOURCE: adapter.source,
            }
        values |= self._router_values(values[Slot.ROUTER]) | self._version_values(set(visible))
        return {slot: value for slot, value in values.items() if value is not None}

    def _router_values(self, name: str | None) -> dict[Slot, Any]:
        if name is None or (routing := self._view.routing(name)) is None:
            return {}
        info = self._view.info(name)
        return {
            Slot.ROUTER_FEATURES: [0.0] * (info.features if info else 0),
            Slot.ROUTER_THRESHOLD: routing.min_confidence,
            Slot.LOGGING_ROUTER: name if self._view.config.routers[name].decision_log else None,
        }

    def _version_values(self, visible: set[str]) -> dict[Slot, Any]:
        values: dict[Slot, Any] = {}
        for name, history in self._view.catalog.histories.items():
            if name in visible and history.base:
                values |= {Slot.PUSHED_ADAPTER: name, Slot.ADAPTER_VERSION: history.current}
            elif name in visible:
                values |= {Slot.PUSHED_ROUTER: name, Slot.ROUTER_VERSION: history.current}
        return values
