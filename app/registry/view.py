"""An ingress replica's copy of the registry: which names exist, who serves each, and with what weights."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from app.config import Config, Routing
from app.errors import LoadError, ModelNotFound
from app.messages import ChatPrompt, ModelInfo, Target, current_request_id
from app.registry.catalog import Catalog
from app.registry.state import ModelState, RegistrySnapshot, RequestCounts
from app.sources.adapter_files import adapter_fingerprint

PromptT = TypeVar("PromptT")
_MAX_NAMES_IN_ERROR = 50


class RegistryView:
    """Answers questions about names without a call to the registry. It can be a second out of date."""

    def __init__(self, config: Config, states: Mapping[str, ModelState], catalog: Catalog) -> None:
        self.config = config
        self.catalog = catalog
        self.states = {name: states[name] for name in config.models}
        self.draining = False
        self._peer_counts: list[RequestCounts] = []

    def update(self, snapshot: RegistrySnapshot) -> None:
        self.catalog = snapshot.catalog or self.catalog
        self.draining, self._peer_counts = snapshot.draining, snapshot.peer_counts
        for name in self.states.keys() & snapshot.states.keys():  # they differ during a redeploy
            self.states[name] = snapshot.states[name]

    @property
    def ingress_replicas(self) -> int:
        return 1 + len(self._peer_counts)

    def total_requests(self, name: str, own: RequestCounts) -> tuple[int, int]:
        """A deployment's running and queued requests: this ingress replica's `own` plus the others'."""
        counts = [each.get(name, (0, 0)) for each in (own, *self._peer_counts)]
        running, queued = map(sum, zip(*counts, strict=True))
        if self._peer_counts:  # each of them counts on the same free slots
            excess = max(0, running - max(self.states[name].replicas, 1) * self.states[name].max_ongoing)
            running, queued = running - excess, queued + excess
        return running, queued

    @property
    def names(self) -> list[str]:
        """Every name that can be served: each model followed by its adapters, and then the aliases."""
        groups = {name: [name] for name in self.config.models}
        for name, adapter in self.catalog.adapters.items():
            if adapter.digest and adapter.base in groups:
                groups[adapter.base].append(name)
        return [name for group in [*groups.values(), self.catalog.aliases] for name in group]

    def first_of_kind(self, kind: str) -> str | None:
        return next((name for name, model in self.config.models.items() if model.kind == kind), None)

    def is_servable(self, name: str) -> bool:
        adapter = self.catalog.adapters.get(name)
        return bool(adapter.files) if adapter else name in self.config.models or name in self.catalog.aliases

    def deployment_of(self, name: str) -> str:
        """The deployment that serves a model or an adapter. Raises ModelNotFound if there is none."""
        deployment = adapter.base if (adapter := self.catalog.adapters.get(name)) else name
        if deployment not in self.states:
            names = self.names
            more = ", and more in /v1/models" if len(names) > _MAX_NAMES_IN_ERROR else ""
            listed = ", ".join(names[:_MAX_NAMES_IN_ERROR]) + more
            raise ModelNotFound(f"There is no model {name[:200]!r}. The models are: {listed}.", "model")
        return deployment

    def info(self, name: str) -> ModelInfo | None:
        return self.states[self.deployment_of(name)].info

    def fingerprint(self, name: str) -> str | None:
        """The fingerprint of a model or an adapter, from what its replicas last reported."""
        info, adapter = self.info(name), self.catalog.adapters.get(name)
        if info and adapter:
            return adapter.digest and adapter_fingerprint(info.fingerprint, adapter.digest)
        return (info and info.fingerprint) or None

    def routing(self, name: str) -> Routing | None:
        """A router's routes and threshold, or None if `name` is not a router."""
        return self.catalog.routing.get(name) or self.config.routers.get(name)

    def is_down(self, name: str) -> bool:
        """Whether a model has no ready replica, other than because it is scaling up from zero."""
        state = self.states[self.deployment_of(name)]
        return state.phase == "loading" and not state.replicas and not state.scales_to_zero

    def with_system_prompt(self, name: str, prompt: PromptT) -> PromptT:
        """Put the adapter's configured system prompt before a chat that has none."""
        adapter = self.catalog.adapters.get(name)
        if not (isinstance(prompt, ChatPrompt) and adapter and adapter.system_prompt):
            return prompt
        if any(message["role"] in ("system", "developer") for message in prompt.messages):
            return prompt
        system = {"role": "system", "content": adapter.system_prompt}
        return replace(prompt, messages=[system, *prompt.messages])

    def resolve_alias(self, target: Target) -> Target:
        """Pick one of an alias's models: the one with the pinned fingerprint, or else at random by weight."""
        weights = self.catalog.aliases.get(target.model)
        if weights is None:
            return target
        if target.fingerprint:
            for name in filter(self.is_servable, weights):
                if self.fingerprint(name) == target.fingerprint:
                    return Target(name, target.fingerprint)
        [name] = random.choices(list(weights), list(weights.values()))
        return Target(name, target.fingerprint)

    def with_weights(self, target: Target, check_fingerprint: bool = True) -> Target:
        """Add the files of the adapter that a target names, if any, and the fingerprint to expect."""
        fingerprint = target.fingerprint or (self.fingerprint(target.model) if check_fingerprint else None)
        adapter = self.catalog.adapters.get(target.model)
        if adapter and not adapter.files:
            raise LoadError(f"Adapter '{target.model}': {adapter.error}")
        return Target(target.model, fingerprint, adapter.files if adapter else None, current_request_id.get())
