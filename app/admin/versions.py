"""Lists and prunes the versions of adapters and routers."""

from collections.abc import Mapping

from app.admin.service import AdminService, Reply
from app.errors import ModelNotFound
from app.registry.catalog import ORIGINAL, History, Version
from app.registry.changes import PruneVersions
from app.registry.etags import versions_etag
from app.registry.references import Reference, references
from app.sources.pushed import Kind


class Versions(AdminService):
    def check_exists(self, kind: Kind, name: str) -> None:
        if kind == "router" and name not in self._view.config.routers:
            routers = ", ".join(self._view.config.routers) or "none"
            raise ModelNotFound(f"There is no router '{name}'. The config has: {routers}.", "name")
        if kind == "adapter" and not self._view.catalog.base_of(name):
            raise ModelNotFound(f"There is no adapter '{name}'.", "name")

    def describe(self, kind: Kind) -> list[Reply]:
        """Describe every adapter or every router, with its versions."""
        config, catalog = self._view.config, self._view.catalog
        adapters = filter(catalog.base_of, catalog.adapters | catalog.histories)
        used_by = references(config, catalog)
        return [self._describe(name, used_by) for name in (config.routers if kind == "router" else adapters)]

    async def prune(self, change: PruneVersions) -> Reply:
        before = self._history(change.name).versions
        if before or change.numbers:
            await self._registry.change(change)
        pruned = sorted(before.keys() - self._history(change.name).versions.keys())
        return self._changed(self._entry(change.name) | {"pruned": pruned})

    def _history(self, name: str) -> History:
        return self._view.catalog.histories.get(name) or History(self._view.catalog.base_of(name), ORIGINAL)

    def _entry(self, name: str) -> Reply:
        return self._describe(name, references(self._view.config, self._view.catalog))

    def _describe(self, name: str, used_by: Mapping[str, list[Reference]]) -> Reply:
        history = self._history(name)
        has_original = history.base is None or self._view.catalog.adapter(f"{name}@{ORIGINAL}")
        versions: dict[int, Version | None] = {ORIGINAL: None} if has_original else {}
        return {
            "name": name,
            "etag": versions_etag(self._view.catalog, name),
            "base_model": history.base,
            "current": history.current,
            "previous": history.previous[-1] if history.previous else None,
            "versions": [
                self._describe_version(name, number, version)
                | {"used_by": [each._asdict() for each in used_by[f"{name}@{number}"]]}
                for number, version in (versions | history.versions).items()
            ],
        }

    def _describe_version(self, name: str, number: int, version: Version | None) -> Reply:
        described = {"version": number} | {
            key: getattr(version, key, None) for key in ("digest", "created", "bytes")
        }
        if adapter := self._view.catalog.adapter(model := f"{name}@{number}"):
            base = adapter.recorded_base and adapter.recorded_base.source
            own = {"digest": adapter.digest, "system_prompt": adapter.system_prompt, "base_source": base}
            return described | own | {"model": model, "fingerprint": self._view.fingerprint(model)}
        is_current = number == self._history(name).current
        fingerprint = self._view.fingerprint(name) if is_current else getattr(version, "fingerprint", None)
        return described | {"model": name if is_current else None, "fingerprint": fingerprint}
