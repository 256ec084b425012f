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

    def scan(self) -> None:
        """Take up whatever has changed on disk, and now and then delete what has expired."""
        self.catalog.scan()
        self.batches.scan()
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + SWEEP_PERIOD_S
            for sweep in self._sweeps:
                with suppress(RoundhouseError):  # a request will report a database that cannot be used
                    sweep()

    def run(self, method: Callable[..., Result], *args: Any) -> Result:
        """Call a method, such as `UsageStore.query`, on the store of its class. It may block."""
        return method(self._by_class[method.__qualname__.partition(".")[0]], *args)
