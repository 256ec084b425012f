"""An ingress replica's copy of the registry: which names exist, who serves each, and with what weights."""

import hashlib
import math
import random
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from app.config import CaptureConfig, Config, Routing, unversioned
from app.errors import LoadError, ModelNotFound
from app.messages import ChatPrompt, ModelInfo, Target
from app.registry.catalog import AliasWeights, Catalog
from app.registry.context import current_request
from app.registry.state import ModelState, RegistrySnapshot, RequestCounts
from app.sources.adapter_files import adapter_fingerprint
from app.sources.digests import steered_fingerprint

PromptT = TypeVar("PromptT")
_MAX_NAMES_IN_ERROR = 50


class RegistryView:
    """Answers questions about names without a call to the registry. It can be a second out of date."""

    def __init__(self, config: Config, states: Mapping[str, ModelState], catalog: Catalog) -> None:
        self.config = catalog.config or config
        self.catalog = catalog
        self.states = {name: states[name] for name in self.config.models}
        self.draining = self.has_batches = False
        self.unconfirmed_replicas = 0
        self.not_lasting: str | None = None
        self.fresh_until = math.inf  # on the monotonic clock. An ingress replica sets it after each poll
        self._peer_counts: list[RequestCounts] = []

    def update(self, snapshot: RegistrySnapshot) -> None:
        self.catalog = snapshot.catalog or self.catalog
        self.draining, self.has_batches = snapshot.draining, snapshot.has_batches
        self.unconfirmed_replicas, self.not_lasting = snapshot.unconfirmed_replicas, snapshot.not_lasting
        self._peer_counts = [peer.counts for peer in snapshot.peers.values()]
        self.config, states = self.catalog.config or self.config, self.states | snapshot.states
        pauses = {} if self.draining else self.catalog.pauses  # so that the held requests can finish
        self.states = {name: replace(states[name], pause=pauses.get(name)) for name in self.config.models}

    @property
    def is_stale(self) -> bool:
        """Whether the registry has been out of reach for so long that teams' keys are not accepted."""
        return time.monotonic() > self.fresh_until

    @property
    def ingress_replicas(self) -> int:
        return 1 + len(self._peer_counts)

    @property
    def is_ready(self) -> bool:
        """Whether the server is not stopping, and no model is starting or has failed outside a change."""
        unserved = {
            state.phase for state in self.states.values() if not (state.replicas or state.is_changing)
        }
        return not (self.draining or {"loading", "failed"} & unserved)

    def requests_elsewhere(self, name: str) -> int:
        """How many requests the other ingress replicas have open with a model."""
        return sum(sum(counts.get(name, ())) for counts in self._peer_counts)

    def total_requests(self, name: str, own: RequestCounts) -> tuple[int, int]:
        """A model's running and queued requests: this ingress replica's `own` plus the others'."""
        counts = [each.get(name, (0, 0)) for each in (own, *self._peer_counts)]
        running, queued = map(sum, zip(*counts, strict=True))
        if self._peer_counts:  # each of them counts on the same free slots
            excess = max(0, running - max(self.states[name].replicas, 1) * self.states[name].max_ongoing)
            running, queued = running - excess, queued + excess
        return running, queued

    @property
    def names(self) -> list[str]:
        """The names that the caller may use: each model followed by its adapters, and then the aliases."""
        groups = {name: [name] for name in self.config.models}
        for name, adapter in self.catalog.adapters.items():
            if adapter.digest and adapter.base in groups:
                groups[adapter.base].append(name)
        caller = current_request().caller
        granted = caller.key.models or () if caller.key else ()
        versions = [name for name in granted if name != unversioned(name) and self.is_servable(name)]
        names = (name for group in [*groups.values(), self.catalog.aliases] for name in group)
        return [*filter(caller.may_use, names), *versions]

    def first_of_kind(self, kind: str, sparse: bool = False) -> str | None:
        """The config's first model of a kind that the caller may use, if possible as `sparse` as asked."""
        names = [name for name, model in self.config.models.items() if model.kind == kind]
        names.sort(key=lambda name: self.is_sparse(name) != sparse)
        return next(filter(current_request().caller.may_use, names), None)

    def is_sparse(self, model: str) -> bool:
        """Whether a model is known to give sparse vectors."""
        return getattr(self.states[model].info or self.config.models[model], "pooling", None) == "splade"

    def is_servable(self, name: str) -> bool:
        adapter = self.catalog.adapter(name)
        return bool(adapter.files) if adapter else name in self.config.models or name in self.catalog.aliases

    def owner_of(self, name: str) -> str:
        """Return an adapter's base model, or a model's own name. Raises ModelNotFound if there is none."""
        owner = adapter.base if (adapter := self.catalog.adapter(name)) else name
        if owner not in self.states:
            if versions := self._versions_of(unversioned(name)):
                raise ModelNotFound(f"There is no model {name[:200]!r}, but there are: {versions}.", "model")
            names = self.names
            more = ", and more in /v1/models" if len(names) > _MAX_NAMES_IN_ERROR else ""
            listed = ", ".join(names[:_MAX_NAMES_IN_ERROR]) + more
            raise ModelNotFound(f"There is no model {name[:200]!r}. The models are: {listed}.", "model")
        return owner

    def _versions_of(self, name: str) -> str:
        versions = [key for key in self.catalog.adapter_versions if unversioned(key) == name]
        return ", ".join(versions[-_MAX_NAMES_IN_ERROR:])

    def info(self, name: str) -> ModelInfo | None:
        return self.states[self.owner_of(name)].info

    def fingerprint(self, name: str) -> str | None:
        """The fingerprint of a model or an adapter, from what its replicas last reported."""
        info, adapter = self.info(name), self.catalog.adapter(name)
        if not (info and adapter):
            return (info and info.fingerprint) or None
        if not adapter.digest:
            return None
        weights = adapter_fingerprint(info.fingerprint, adapter.digest)
        generator = self.config.generators.get(adapter.base)
        defaults = generator.default_steering(name) if generator else {}
        return steered_fingerprint(weights, info.steering or {}, defaults)

    def routing(self, name: str) -> Routing | None:
        """A router's routes and threshold, or None if `name` is not a router."""
        return self.catalog.routing.get(name) or self.config.routers.get(name)

    def capture_settings(self, name: str) -> CaptureConfig | None:
        """The `capture` of a model or an adapter. An adapter that sets none has its base's."""
        name = unversioned(name)
        model = self.config.models.get(self.catalog.base_of(name) or name)
        adapter = getattr(model, "adapters", {}).get(name)
        return (adapter and adapter.capture) or getattr(model, "capture", None)

    def is_down(self, name: str) -> bool:
        """Whether a model has no ready replica, other than because it is scaling up from zero."""
        state = self.states[self.owner_of(name)]
        return state.phase == "loading" and not state.replicas and not state.scales_to_zero

    def with_system_prompt(self, name: str, prompt: PromptT) -> PromptT:
        """Put the adapter's configured system prompt before a chat that has none."""
        adapter = self.catalog.adapter(name)
        if not (isinstance(prompt, ChatPrompt) and adapter and adapter.system_prompt):
            return prompt
        if any(message["role"] in ("system", "developer") for message in prompt.messages):
            return prompt
        system = {"role": "system", "content": adapter.system_prompt}
        return replace(prompt, messages=[system, *prompt.messages])

    def resolve_alias(self, target: Target) -> Target:
        """Pick one of an alias's models: the one with the pinned fingerprint, or else one by weight."""
        alias = target.model
        if (weights := self.catalog.aliases.get(alias)) is None:
            return target
        if target.fingerprint:
            for name in filter(self.is_servable, weights):
                if self.fingerprint(name) == target.fingerprint:
                    return Target(name, target.fingerprint, alias=alias)
        return Target(
            choose_target(alias, weights, current_request().session), target.fingerprint, alias=alias
        )

    def with_weights(self, target: Target, check_fingerprint: bool = True) -> Target:
        """Add the files of the adapter that a target names, if any, and the fingerprint to expect."""
        fingerprint = target.fingerprint or (self.fingerprint(target.model) if check_fingerprint else None)
        adapter = self.catalog.adapter(target.model)
        if adapter and not adapter.files:
            raise LoadError(f"Adapter '{target.model}': {adapter.error}")
        return Target(target.model, fingerprint, adapter.files if adapter else None, current_request().id)


def choose_target(alias: str, weights: AliasWeights, session: str | None) -> str:
    """Choose by weight: at random, or always alike for one session.

    That is weighted rendezvous hashing, so raising a target's weight moves sessions only to that target.
    """
    if session is None:
        return random.choices(list(weights), list(weights.values()))[0]

    def score(target: str) -> float:
        digest = hashlib.blake2b(ascii((alias, session, target)).encode(), digest_size=6).digest()
        return weights[target] / -math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return max(weights, key=score)
