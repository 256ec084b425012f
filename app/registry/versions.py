"""The files of pushed versions, each set in a folder of `state_dir/versions` that is named by its digest."""

import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from app.errors import LoadError, ModelUnavailable
from app.registry.catalog import AdapterEntry, Version
from app.registry.database import Database
from app.registry.uploads import unpacked_folder
from app.sources.folders import sync
from app.sources.pushed import folder_digest, list_files

CHUNK_BYTES = 4 * 2**20
_UNUSED = ".roundhouse-unused"  # the suffix of an empty file beside a folder that may be deleted
INCOMPLETE = "Its files are missing or incomplete. Restore `versions/` in `state_dir`, or push it again."
_PUSH_TIMEOUT_S = 3600  # after which another registry's push is taken to have been abandoned


class VersionFiles:
    """Reads the folders of versions."""

    def __init__(self, database: Database) -> None:
        self._database, self._folder = database, database.folder / "versions"

    def folder_of(self, digest: str) -> Path:
        return self._folder / digest

    def sizes(self, digest: str) -> dict[str, int]:
        """Return the size of each of a version's files, by its path in the folder."""
        folder = self.folder_of(digest)
        if not folder.is_dir():
            raise LoadError(f"There is no folder {folder}.")
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in list_files(folder)}

    def read(self, digest: str, path: str, offset: int) -> bytes:
        try:
            with (self.folder_of(digest) / path).open("rb") as file:
                file.seek(offset)
                return file.read(CHUNK_BYTES)
        except OSError as error:
            raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


class VersionStore(VersionFiles):
    """Adds and deletes the folders of versions. A folder is whole before it gets its name.

    Only a folder that was marked as unused is ever deleted. Any other may be the user's, or belong to a newer
    `state.db` than the one that has been restored.
    """

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.in_use: set[str] = set()  # the digests of the saved versions
        self.incomplete: set[str] = set()  # those of them whose files are not all there
        self._lock = threading.Lock()
        self._pushing = Counter[str]()  # the digests that are stored, and not yet in the catalog

    def adapter_entry(self, base: str, version: Version) -> AdapterEntry:
        return AdapterEntry(
            base,
            str(self.folder_of(version.digest)),
            "push",
            digest=version.digest,
            error=INCOMPLETE if version.digest in self.incomplete else None,
            system_prompt=version.system_prompt,
            max_concurrent_requests=version.max_concurrent_requests,
            ignore_base_mismatch=version.ignore_base_mismatch,
            recorded_base=version.recorded_base,
            kind=version.kind,
        )

    def hold(self, upload: str, version: Version) -> str:
        """Move a version that was unpacked from an upload into its folder, and return that.

        The folder is kept until `release` is called for it, and then for as long as a version has it.
        """
        with self._database.write_errors(), self._lock:
            self._move_into_place(unpacked_folder(self._database, upload), version.digest)
            self._pushing[version.digest] += 1
        return str(self.folder_of(version.digest))

    def verify(self, versions: Iterable[Version]) -> None:
        """Update `incomplete` from the size of these versions' files. A replica checks their content."""
        for version in versions:
            size = None
            with suppress(LoadError, OSError):
                size = sum(self.sizes(version.digest).values())
            (self.incomplete.discard if size == version.bytes else self.incomplete.add)(version.digest)

    def check_present(self, digest: str) -> None:
        """Raise if the folder has gone since `hold`, as it can when the registry restarts meanwhile."""
        if not self.folder_of(digest).is_dir():
            raise ModelUnavailable("The registry restarted during the push. Send it again.")

    def release(self, digest: str) -> None:
        """End the push that stored a folder, which is deleted if it is new and no version has it."""
        with self._lock:
            self._pushing -= {digest: 1}
            self._delete_if_unused(digest)

    def delete(self, digests: Iterable[str]) -> None:
        """Delete the folders of versions that have just been removed from the catalog."""
        with self._lock:
            for digest in digests:
                try:
                    self._marker(digest).touch()
                except OSError:  # the disk is full, and deleting is what frees it
                    if digest not in self._pushing:
                        shutil.rmtree(self.folder_of(digest), ignore_errors=True)
                self._delete_if_unused(digest)

    def sweep(self) -> None:
        """Finish the deletions and the failed pushes that a crash cut short."""
        with self._lock, suppress(OSError):
            for marker in list(self._folder.glob(f"*{_UNUSED}")):
                if time.time() - marker.stat().st_mtime > _PUSH_TIMEOUT_S:
                    self._delete_if_unused(marker.stem)

    def stored(self) -> tuple[str, set[str]]:
        """Return the folder of all versions, and the digests of those of which a node may keep a copy."""
        with self._lock:
            return str(self._folder), self.in_use | self._pushing.keys()

    def _marker(self, digest: str) -> Path:
        return self._folder / f"{digest}{_UNUSED}"

    def _delete_if_unused(self, digest: str) -> None:
        with suppress(OSError):
            if digest not in self._pushing and self._marker(digest).exists():
                if digest not in self.in_use and self.folder_of(digest).exists():
                    shutil.rmtree(self.folder_of(digest))
                self._marker(digest).unlink()

    def _move_into_place(self, staging: Path, digest: str) -> None:
        folder = self.folder_of(digest)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if not folder.exists():
            self._marker(digest).touch()
        elif folder_digest(folder) == digest:
            return
        shutil.rmtree(folder, ignore_errors=True)  # pushing again repairs a damaged folder
        staging.rename(folder)
        sync(self._folder)
