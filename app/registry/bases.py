"""Records which base model each pushed or loaded adapter was added to, and notices when that changes."""

from dataclasses import replace

from app.messages import BaseIdentity
from app.registry.adapter_folders import AdapterHosts
from app.registry.catalog import AdapterEntry, interned
from app.registry.saved_state import SavedState
from app.sources.base_identity import describe_change, identify, is_recorded_base


class BaseModels:
    """The adapters' base models, as far as the registry can see them. Replicas make the final check."""

    def __init__(self, hosts: AdapterHosts) -> None:
        self._sources = {
            name: (host.source, revisions.get(host.source, host.revision))
            for name, (host, revisions) in hosts.items()
        }
        self._identities: dict[str, BaseIdentity] = {}
        self._mismatches: dict[tuple[str, BaseIdentity], bool] = {}

    def forget(self) -> None:
        """Read the models' files again when they are next needed. They may have been downloaded since."""
        self._identities.clear()
        self._mismatches.clear()

    def record(self, saved: SavedState) -> bool:
        """Give its base model to each adapter and version without one. Returns whether any was."""
        is_changed = False
        for name, adapter in saved.adapters.items():
            if not adapter.recorded_base and adapter.base in self._sources:
                saved.adapters[name] = replace(adapter, recorded_base=self._identity(adapter.base))
                is_changed = True
        for history in saved.histories.values():
            for number, version in history.versions.items():
                if not version.recorded_base and history.base and history.base in self._sources:
                    history.versions[number] = replace(version, recorded_base=self._identity(history.base))
                    is_changed = True
        return is_changed

    def mismatch(self, adapter: AdapterEntry | None) -> str | None:
        """Return why an adapter cannot be served, if its base is known to be another model now."""
        if not (adapter and (recorded := adapter.recorded_base)):
            return None
        present = self._identity(adapter.base)
        if (key := (adapter.base, recorded)) not in self._mismatches:
            self._mismatches[key] = is_recorded_base(recorded, present) is False
        if not self._mismatches[key]:
            return None
        return describe_change(adapter.base, recorded, present, adapter.origin == "push")

    def _identity(self, host: str) -> BaseIdentity:
        if host not in self._identities:
            self._identities[host] = interned(identify(*self._sources[host]))
        return self._identities[host]
