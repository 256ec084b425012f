"""What one ingress replica believes: which names there are, who serves each, and with what weights."""

import random
from collections.abc import Mapping
from dataclasses import replace

from app.config import Config, EmbedderConfig, Routing
from app.errors import LoadError, ModelNotFound
from app.gateway.admission import Gate
from app.gateway.backend import Load, ModelState, View
from app.gateway.tracing import request_id
from app.messages import Chat, ModelInfo, Target
from app.registry.catalog import Catalog
from app.sources.adapter_files import adapter_fingerprint

_LISTED = 50  # names in an error


class Directory:
    def __init__(self, config: Config, states: Mapping[str, ModelState], catalog: Catalog) -> None:
        self.config = config
        self.catalog = catalog
        self.draining = False
        self._others: list[Load] = []
        self.gates = {name: Gate(name, model, states[name]) for name, model in config.models.items()}

    def update(self, view: View) -> None:
        self.catalog = view.catalog or self.catalog
        self.draining, self._others = view.draining, view.others
        for name in self.gates.keys() & view.states.keys():  # they differ during a redeploy
            self.gates[name].peers = self.peers
            self.gates[name].update(view.states[name])

    @property
    def peers(self) -> int:
        """The ingress replicas, this one included."""
        return 1 + len(self._others)

    @property
    def own_load(self) -> Load:
        return {name: (gate.running, gate.queued) for name, gate in self.gates.items()}

    def load(self, name: str) -> tuple[int, int]:
        """A deployment's running and queued requests, over all ingress replicas."""
        state, loads = (
            self.gates[name].state,
            [load.get(name, (0, 0)) for load in (self.own_load, *self._others)],
        )
        running, queued = map(sum, zip(*loads, strict=True))
        if self._others:  # each of them counts on the same free slots
            excess = max(0, running - max(state.replicas, 1) * state.max_ongoing)
            running, queued = running - excess, queued + excess
        return running, queued

    @property
    def names(self) -> list[str]:
        families = {name: [name] for name in self.config.models}
        for name, adapter in self.catalog.adapters.items():
            if adapter.digest and adapter.base in families:
                families[adapter.base].append(name)
        return [name for family in [*families.values(), self.catalog.aliases] for name in family]

    @property
    def first_embedder(self) -> str | None:
        return next((name for name, m in self.config.models.items() if isinstance(m, EmbedderConfig)), None)

    def is_servable(self, name: str) -> bool:
        adapter = self.catalog.adapters.get(name)
        return bool(adapter.files) if adapter else name in self.config.models or name in self.catalog.aliases

    def owner(self, name: str) -> str:
        """The deployment that serves a model or an adapter."""
        owner = adapter.base if (adapter := self.catalog.adapters.get(name)) else name
        if owner not in self.gates:
            names = self.names
            listed = ", ".join(names[:_LISTED]) + (", and more in /v1/models" if len(names) > _LISTED else "")
            raise ModelNotFound(f"There is no model {name[:200]!r}. The models are: {listed}.", "model")
        return owner

    def info(self, name: str) -> ModelInfo | None:
        return self.gates[self.owner(name)].state.info

    def fingerprint(self, name: str) -> str | None:
        """What a model or an adapter is believed to have loaded."""
        info, adapter = self.info(name), self.catalog.adapters.get(name)
        if info and adapter:
            return adapter.digest and adapter_fingerprint(info.fingerprint, adapter.digest)
        return (info and info.fingerprint) or None

    def routing(self, name: str) -> Routing | None:
        """None if `name` is no router."""
        return self.catalog.routing.get(name) or self.config.routers.get(name)

    def is_down(self, name: str) -> bool:
        """Whether a model is loading for another reason than that it was woken."""
        state = self.gates[self.owner(name)].state
        return state.phase == "loading" and not state.may_sleep

    def instructed(self, name: str, chat: Chat) -> Chat:
        """With the adapter's own system prompt, unless the chat has one."""
        adapter = self.catalog.adapters.get(name)
        has_own = any(message["role"] in ("system", "developer") for message in chat.messages)
        if has_own or not (adapter and adapter.system_prompt):
            return chat
        return replace(chat, messages=[{"role": "system", "content": adapter.system_prompt}, *chat.messages])

    def choose(self, target: Target) -> Target:
        """One of an alias's targets, by weight, or the one that has the pinned weights."""
        weights = self.catalog.aliases.get(target.model)
        if weights is None:
            return target
        if target.fingerprint:
            for name in filter(self.is_servable, weights):
                if self.fingerprint(name) == target.fingerprint:
                    return Target(name, target.fingerprint)
        [name] = random.choices(list(weights), list(weights.values()))
        return Target(name, target.fingerprint)

    def expect(self, target: Target, believe: bool = True) -> Target:
        """All that a replica needs to find the weights, and to see whether they are the ones that we mean."""
        fingerprint = target.fingerprint or (self.fingerprint(target.model) if believe else None)
        adapter = self.catalog.adapters.get(target.model)
        if adapter and not adapter.files:
            raise LoadError(f"Adapter '{target.model}': {adapter.error}")
        return Target(target.model, fingerprint, adapter.files if adapter else None, request_id.get())
