"""Everything that the registry keeps in `state_dir`."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.config import Config
from app.errors import RoundhouseError
from app.messages import Result
from app.registry.batches.store import BatchStore
from app.registry.decisions import DecisionStore
from app.registry.files import FileStore
from app.registry.selections import SelectionStore
from app.registry.store import CatalogStore
from app.registry.usage import UsageStore

SWEEP_PERIOD_S = 60.0


class Stores:
    """One of each store. Other processes reach them by sending one of their methods to `run`."""

    def __init__(self, config: Config, state_dir: Path, revisions: Mapping[str, str | None]) -> None:
        self.catalog = CatalogStore(config, state_dir, revisions)
        database, versions = self.catalog.database, self.catalog.versions
        files = FileStore(database, versions.uploads, config.max_files_mib)
        self.batches = BatchStore(database, files, config.max_request_mib)
        records = UsageStore(database), DecisionStore(database, config), SelectionStore(database)
        stores = self.catalog, versions, versions.uploads, files, self.batches, *records
        self._by_class = {type(store).__name__: store for store in stores}
        self._sweeps = files.sweep, self.batches.sweep, versions.sweep, versions.uploads.sweep
        self._next_sweep = 0.0
        self._database, self._files = database, files
        self._missing_files = files.missing()
        self._scan_catalog(verify_all=False)

    def scan(self) -> None:
        """Take up whatever has changed on disk, and now and then delete what has expired."""
        is_due = time.monotonic() >= self._next_sweep
        if is_due:
            with suppress(RoundhouseError):
                self._missing_files = self._files.missing()
        self._scan_catalog(verify_all=is_due)
        self.batches.scan()
        if is_due:
            self._next_sweep = time.monotonic() + SWEEP_PERIOD_S
            for sweep in self._sweeps:
                with suppress(RoundhouseError):  # a request will report a database that cannot be used
                    sweep()
        if self._database.path.exists():
            self._database.space.fill_reserve()

    def _scan_catalog(self, verify_all: bool) -> None:
        """Publish the catalog, with what is wrong with the disk among its warnings."""
        warnings = [self._database.space.warning()]
        if missing := self._missing_files:
            names = ", ".join(missing[:5]) + (f" and {len(missing) - 5:,} more" if missing[5:] else "")
            warnings.append(f"The content of {names} is missing. Restore `files/` in `state_dir`.")
        self.catalog.warnings = list(filter(None, warnings))
        self.catalog.scan(verify_all)

    def run(self, method: Callable[..., Result], *args: Any) -> Result:
        """Call a method, such as `UsageStore.query`, on the store of its class. It may block."""
        return method(self._by_class[method.__qualname__.partition(".")[0]], *args)
