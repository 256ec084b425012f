"""Private copies of adapters, as a training loop soon overwrites the folder that it loaded one from."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from app.errors import InvalidRequest
from app.registry.catalog import Adapter, Catalog
from app.sources.adapter_files import served_files


class Copies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir()

    def take(self, adapter: Adapter, catalog: Catalog) -> Adapter:
        """One call at a time. It removes the earlier copies that `catalog` has no use for."""
        in_use = {Path(each.source).parent for each in catalog.adapters.values()}
        for unused in set(self._folder.iterdir()) - in_use:
            shutil.rmtree(unused)
        original = Path(adapter.source)
        try:
            copy = Path(tempfile.mkdtemp(dir=self._folder), original.name)  # errors then give the user's name
            copy.mkdir()
            for file in served_files(original):
                shutil.copyfile(file, copy / file.name)
        except OSError as error:
            raise InvalidRequest(f"Cannot copy {original} to {self._folder}: {error.strerror}.") from None
        return replace(adapter, source=str(copy))
