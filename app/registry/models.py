"""Combines the config's models with the live changes to them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from app.config import Config
from app.config.spec import Body, ModelSpec
from app.errors import Forbidden
from app.registry.adapter_folders import AdapterHosts, DiscoveredAdapters
from app.registry.bases import BaseModels
from app.registry.saved_state import LiveModel
from app.registry.trust import check_trusted


class ConfiguredModels:
    """The models as the server's config has them.

    The later edit wins. A live change records the config's entry for its name, and holds until that changes.
    """

    def __init__(self, config: Config, specs: Mapping[str, ModelSpec] | None = None) -> None:
        self.config = config
        self.specs = dict(specs or {name: ModelSpec(model) for name, model in config.models.items()})

    def with_options(self, options: Mapping[str, dict[str, Any]]) -> Self:
        """Return these models with the config's `deployments`, which can change without a restart."""
        specs = {name: replace(spec, options=options.get(name, {})) for name, spec in self.specs.items()}
        return type(self)(self.config, specs)

    def entry(self, name: str) -> Body | None:
        """Return what the config says about a name. It may give it to an adapter or an alias."""
        if name in self.specs:
            return self.specs[name].body
        return {"kind": "other"} if name in self.config.owners or name in self.config.aliases else None

    def in_force(self, changes: Mapping[str, LiveModel]) -> dict[str, LiveModel]:
        """Return the changes that the config has not overtaken."""
        return {name: change for name, change in changes.items() if not self.why_overtaken(name, change)}

    def why_overtaken(self, name: str, change: LiveModel) -> str | None:
        if change.replaces != self.entry(name):
            return "its entry in the config has changed since."
        try:
            if change.body:
                check_trusted(ModelSpec.parse(change.body), self.config, self.specs)
        except Forbidden as error:
            return f"the config no longer allows it. {error.message}"
        return None


class ServedModels:
    """The models that are served, and what is known of their files. `previous` saves reading those again."""

    def __init__(
        self, configured: ConfiguredModels, changes: Mapping[str, LiveModel], previous: Self | None = None
    ) -> None:
        self.configured, self.changes = configured, configured.in_force(changes)
        self.specs = dict(configured.specs)
        for name, change in self.changes.items():
            if change.body is None:
                self.specs.pop(name, None)
            else:
                self.specs[name] = replace(ModelSpec.parse(change.body), revisions=change.revisions)
        self.adapters: DiscoveredAdapters = DiscoveredAdapters(
            self.hosts, previous.adapters if previous else None
        )
        self.bases = BaseModels(self.hosts)

    def with_changes(self, changes: Mapping[str, LiveModel]) -> Self:
        is_same = changes == self.changes or self.configured.in_force(changes) == self.changes
        return self if is_same else type(self)(self.configured, changes, self)

    @cached_property
    def config(self) -> Config:
        """The server's config with these models. It is not validated, as routes may use pushed adapters."""
        models = {name: spec.config for name, spec in self.specs.items()}
        return self.configured.config.model_copy(update={"models": models})

    @property
    def hosts(self) -> AdapterHosts:
        """The config and the revisions of each model that takes adapters."""
        return {
            name: (model, self.specs[name].revisions) for name, model in self.config.adapter_hosts.items()
        }
