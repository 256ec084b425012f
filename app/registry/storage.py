"""Storage, which holds what users have given the server, and its client. The catalog is not part of it."""

import asyncio
import inspect
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from app.config import Config
from app.errors import Forbidden, RoundhouseError
from app.registry.backups.store import BackupStore
from app.registry.batches.store import BatchStore
from app.registry.captures import CaptureStore
from app.registry.database import Database
from app.registry.files import FileStore
from app.registry.request_record import RecentRequests
from app.registry.responses import ResponseStore
from app.registry.rpc import Client, Send, remote
from app.registry.selections import SelectionStore
from app.registry.uploads import UploadStore
from app.registry.usage import UsageStore
from app.registry.versions import VersionFiles

SWEEP_PERIOD_S = 60.0
# These calls save something that a user expects to last. Every version, file and batch begins as an upload.
_MUST_LAST = {("uploads", "write"), ("files", "write_upload"), ("captures", "set_feedback")}


class StorageReport(NamedTuple):
    """What a scan of storage found."""

    has_batches: bool = False  # some batch has not ended
    warnings: tuple[str, ...] = ()


class Storage:
    """One of each store. A server runs it in a process of its own, so that bulk data delays nothing else."""

    def __init__(self, config: Config, state_dir: Path, not_lasting: str | None = None) -> None:
        self._database = database = Database(state_dir.absolute())
        self.uploads, self.versions = UploadStore(database, config.max_upload_mib), VersionFiles(database)
        self.backups = BackupStore(database)
        self.files = FileStore(database, self.uploads, config.max_files_mib)
        self.batches = BatchStore(database, self.files, config.max_request_mib)
        self.usage, self.captures = UsageStore(database), CaptureStore(database)
        self.selections, self.responses = SelectionStore(database), ResponseStore(config.response_store)
        self.requests = RecentRequests()
        self._threads = ThreadPoolExecutor(32)
        self._missing_files: list[str] = []
        self._swept_at = -math.inf
        self._not_lasting = not_lasting

    async def call(self, store: str, method: str, *args: Any) -> Any:
        """Run a method of one of the stores, for a `StorageClient`."""
        if self._not_lasting and (store, method) in _MUST_LAST:
            raise Forbidden(self._not_lasting)
        work = getattr(getattr(self, store), method)
        if inspect.iscoroutinefunction(work):
            return await work(*args)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def scan(self, not_lasting: str | None = None) -> StorageReport:
        """Delete what has expired, and report. `not_lasting` says why uploads must be refused from now on."""
        self._not_lasting = not_lasting
        self.responses.evict()
        await asyncio.to_thread(self._scan_disk)
        warnings = [self._database.space.warning()]
        if missing := self._missing_files:
            names = ", ".join(missing[:5]) + (f" and {len(missing) - 5:,} more" if missing[5:] else "")
            warnings.append(f"The content of {names} is missing. Restore `files/` in `state_dir`.")
        return StorageReport(self.batches.has_work, tuple(filter(None, warnings)))

    def _scan_disk(self) -> None:
        self.batches.scan()
        self._database.fill_reserve()
        if time.monotonic() >= self._swept_at + SWEEP_PERIOD_S:
            self._swept_at = time.monotonic()
            with suppress(RoundhouseError):  # a request will report a database that cannot be used
                self._missing_files = self.files.missing()
            for store in (self.files, self.batches, self.backups, self.uploads):
                with suppress(RoundhouseError):
                    store.sweep()


class UploadClient(Client):
    write = remote(UploadStore.write)
    unpack = remote(UploadStore.unpack)
    discard = remote(UploadStore.discard)


class VersionClient(Client):
    sizes = remote(VersionFiles.sizes)
    read = remote(VersionFiles.read)


class BackupClient(Client):
    read = remote(BackupStore.read)
    discard = remote(BackupStore.discard)


class FileClient(Client):
    write_upload = remote(FileStore.write_upload)
    add_upload = remote(FileStore.add_upload)
    get = remote(FileStore.get)
    page = remote(FileStore.page)
    read = remote(FileStore.read)
    delete = remote(FileStore.delete)


class BatchClient(Client):
    create = remote(BatchStore.create)
    get = remote(BatchStore.get)
    page = remote(BatchStore.page)
    cancel = remote(BatchStore.cancel)
    advance = remote(BatchStore.advance)
    exchange = remote(BatchStore.exchange)


class UsageClient(Client):
    save = remote(UsageStore.save)
    query = remote(UsageStore.query)


class CaptureClient(Client):
    save = remote(CaptureStore.save)
    page = remote(CaptureStore.page)
    set_feedback = remote(CaptureStore.set_feedback)
    set_metadata = remote(CaptureStore.set_metadata)
    delete = remote(CaptureStore.delete)


class RecentRequestClient(Client):
    add = remote(RecentRequests.add)
    newest = remote(RecentRequests.newest)


class SelectionClient(Client):
    get = remote(SelectionStore.get)
    add = remote(SelectionStore.add)
    free = remote(SelectionStore.free)


class ResponseClient(Client):
    put = remote(ResponseStore.put)
    get = remote(ResponseStore.get)
    get_items = remote(ResponseStore.get_items)
    delete = remote(ResponseStore.delete)


class StorageClient:
    """The client of `Storage`. `call` is `Storage.call`, or a way to reach that in another process."""

    def __init__(self, call: Send) -> None:
        self.uploads = UploadClient(partial(call, "uploads"))
        self.versions = VersionClient(partial(call, "versions"))
        self.backups = BackupClient(partial(call, "backups"))
        self.files = FileClient(partial(call, "files"))
        self.batches = BatchClient(partial(call, "batches"))
        self.usage = UsageClient(partial(call, "usage"))
        self.captures = CaptureClient(partial(call, "captures"))
        self.requests = RecentRequestClient(partial(call, "requests"))
        self.selections = SelectionClient(partial(call, "selections"))
        self.responses = ResponseClient(partial(call, "responses"))
