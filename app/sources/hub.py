"""Calls the Hugging Face Hub, and turns each failure into a one-line LoadError with a cause and a remedy."""

import errno
import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    filter_repo_objects,
    hf_raise_for_status,
)

from app.errors import LoadError

logger = logging.getLogger(__name__)

# Enough to load any model that we serve, and none of the ONNX, TensorFlow or training copies beside it.
_ALLOW_PATTERNS = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.py", "adapter_model.bin"]
_ALLOW_PATTERNS += ["model_head.pkl"]  # SetFit's
_IGNORE_PATTERNS = ["onnx/*", "openvino/*", "original/*", "checkpoint-*", "consolidated*"]
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_READ_BYTES = 2**20  # at a time, of a file that is not downloaded

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class _HubApi(huggingface_hub.HfApi):
    """An HfApi with a timeout. Without one it hangs on a hub that accepts a connection and never replies."""

    def repo_info(self, *args: Any, **options: Any) -> Any:
        options["timeout"] = constants.HF_HUB_ETAG_TIMEOUT
        return super().repo_info(*args, **options)


class _RemoteFile(io.RawIOBase):
    """A file on the hub, of which only the ranges that are read are sent."""

    def __init__(self, repo: str, file: str, revision: str | None) -> None:
        self._repo, self._file, self._revision, self._position = repo, file, revision, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            with _hub_errors(self._repo, self._revision, self._file):
                data = self._read_range(self._position, self._position + len(buffer))
        except LoadError as error:
            if isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
                raise FileNotFoundError(errno.ENOENT, error.message, self._file) from None
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_range(self, start: int, end: int) -> bytearray:
        url = huggingface_hub.hf_hub_url(self._repo, self._file, revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        data, session = bytearray(), huggingface_hub.get_session()
        with session.stream("GET", url, headers=headers, timeout=constants.HF_HUB_ETAG_TIMEOUT) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return data
            hf_raise_for_status(response)
            skipped = (
                0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            )  # a mirror may send all
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + end - start:
                    break
        return data[skipped : skipped + end - start]


def open_file(repo: str, file: str, revision: str | None, cached_only: bool = False) -> BinaryIO:
    """Open a file to read from its start, without downloading it. A missing one is a `FileNotFoundError`."""
    _check_not_paths(file, revision or "")
    with _hub_errors(repo, revision, file):
        path = huggingface_hub.try_to_load_from_cache(repo, file, revision=revision)
    if isinstance(path, str):
        return Path(path).open("rb")
    if cached_only:
        raise FileNotFoundError(errno.ENOENT, "Not in the cache", file)
    return io.BufferedReader(_RemoteFile(repo, file, revision), _READ_BYTES)


def resolve(repo: str, revision: str | None) -> str:
    """Return the commit that a revision points to, or the cached one if the hub will not say."""
    _check_not_paths(revision or "")
    look_up = partial(_HubApi().resolve_revision, repo, revision=revision)
    with _hub_errors(repo, revision):
        try:
            return look_up(local_files_only=constants.HF_HUB_OFFLINE).resolved  # or it warns of being offline
        except errors.RevisionNotFoundError:
            raise
        except (httpx2.HTTPError, ValueError) as error:  # such as a rate limit, or a proxy's login page
            with suppress(errors.RevisionResolutionError):
                commit = look_up(local_files_only=True).resolved
                logger.warning("Using the cached commit %s. %s", commit, _explain(error, repo, revision, ""))
                return commit
            raise


def download(repo: str, file: str, revision: str | None, cached_only: bool = False) -> Path:
    """Return the path of `file` or, if that is empty, of a folder with all that the model needs."""
    _check_not_paths(file, revision or "")
    options: dict[str, Any] = {"local_files_only": True} if cached_only else {}
    with _hub_errors(repo, revision, file):
        if file:
            return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision, **options))
        snapshot = partial(_snapshot, repo, revision, cached_only)
        folder = snapshot(_ALLOW_PATTERNS, is_whole=_has_weights)
        if pickles := _pickle_patterns(folder):
            snapshot(pickles, is_whole=_has_weights)
        return folder


def list_files(repo: str, revision: str | None) -> list[str]:
    """Return the paths of a repository's files, or none if the hub will not say."""
    with suppress(httpx2.HTTPError, errors.OfflineModeIsEnabled, ValueError):
        if info := _describe(repo, revision or "main"):
            return [each.rfilename for each in info.siblings or ()]
    return []


def _check_not_paths(*names: str) -> None:
    """The library looks for a revision or a file in its cache, and would follow one that leads out of it."""
    for name in names:
        if name.startswith("/") or ".." in name.split("/"):
            raise LoadError(f"{name[:200]!r} cannot be a revision or a file on the hub.")


def _snapshot(
    repo: str, revision: str | None, cached_only: bool, patterns: list[str], is_whole: Callable[[Path], bool]
) -> Path:
    """Download the files that match `patterns`.

    Some mirrors cannot list a commit's tree. The library then fails, or returns whatever it has
    cached, however little that is.
    """
    filters: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _IGNORE_PATTERNS}
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                repo, revision=revision, local_files_only=cached_only, **filters
            )
        )
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError) and (
            found := _file_by_file(repo, revision, filters)
        ):
            return found
        raise
    if not (cached_only or constants.HF_HUB_OFFLINE or is_whole(folder)):
        with suppress(errors.HfHubHTTPError, httpx2.HTTPError):  # loading it will name what is missing
            _file_by_file(repo, revision, filters)
    return folder


def _file_by_file(repo: str, revision: str | None, filters: dict[str, Any]) -> Path | None:
    """Download the files that the model's description lists. None if the hub describes no such revision."""
    info, folder = _describe(repo, revision or "main"), None
    if info:
        names = filter_repo_objects((each.rfilename for each in info.siblings or ()), **filters)
        for name in sorted(names, key=lambda name: (name.endswith(_WEIGHT_SUFFIXES), name)):  # weights last
            path = Path(huggingface_hub.hf_hub_download(repo, name, revision=info.sha))
            folder = path.parents[name.count("/")]
    return folder


def _describe(repo: str, revision: str) -> Any:
    """Return the description of a revision. A mirror may have a commit's only as that of the newest."""
    for asked in (revision, None, "main"):
        with suppress(errors.HfHubHTTPError):
            if revision in (asked, (info := _HubApi().repo_info(repo, revision=asked)).sha):
                return info
    return None


def _has_weights(folder: Path) -> bool:
    """Whether a folder has a weights file, and the last of any numbered ones."""
    names = [path.name for path in folder.rglob("*") if path.suffix in _WEIGHT_SUFFIXES]
    shards = [found for name in names if (found := re.search(r"-(\d+)-of-(\d+)\.", name))]
    return any(found[1] == found[2] for found in shards) if shards else bool(names)


def download_config(repo: str, revision: str | None) -> Path:
    """Download `config.json` alone. As a part of a snapshot, it does not pass for the whole model later."""
    with _hub_errors(repo, revision):
        return _snapshot(repo, revision, False, ["config.json"], is_whole=lambda _: True) / "config.json"


def _pickle_patterns(folder: Path) -> list[str]:
    """Return the patterns of the `.bin` weights of those modules that have a config and no safetensors."""
    modules = [each.parent for each in folder.glob("**/config.json") if "Pooling" not in each.parent.name]
    lacking = [module for module in modules if not any(module.glob("*.safetensors"))]
    return [str(module.relative_to(folder) / "pytorch_model*.bin") for module in lacking]


@contextmanager
def _hub_errors(repo: str, revision: str | None, file: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise LoadError(_explain(error, repo, revision, file)) from error


def _explain(error: BaseException, repo: str, revision: str | None, file: str) -> str:
    # These two errors only say that the cache has no copy, so the error that caused them is reported.
    if isinstance(error, errors.RevisionResolutionError | errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    hub = constants.ENDPOINT
    match error:
        case errors.GatedRepoError():
            return f"'{repo}' is gated. Accept its terms at {hub}/{repo}, then {_LOG_IN}."
        case errors.RepositoryNotFoundError():
            return (
                f"'{repo}' is not a folder here, nor a model on the hub. "
                f"Check its spelling; if it is private, {_LOG_IN}."
            )
        case errors.HFValidationError():
            return f"'{repo}' is not a folder here, nor a hub id. Write `org/model`, or the path of a folder."
        case errors.RevisionNotFoundError():
            return f"'{repo}' has no revision '{revision}'. Give `revision` a branch, tag or commit of it."
        case errors.RemoteEntryNotFoundError() if file:
            return f"'{repo}' has no file '{file}'. Its files are listed at {hub}/{repo}."
        case errors.OfflineModeIsEnabled() | errors.RevisionResolutionError():
            return (
                f"'{repo}' is not downloaded, and HF_HUB_OFFLINE is set. "
                "Unset it, or run `roundhouse pull` first where there is a network."
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            remedy = f"Check its spelling, or {_LOG_IN}" if status in (401, 403, 404) else "Try again later"
            return f"The hub at {hub} answered {status} for '{repo}'. {remedy}."
        case OSError(errno=errno.ENOSPC | errno.EACCES | errno.EROFS | errno.EDQUOT):
            return (
                f"Cannot save '{repo}' in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Set HF_HOME to a folder that you can write to and that has room."
            )
    cause = " ".join(str(error).split()).rpartition("] ")[2].rstrip(".") or type(error).__name__
    return (
        f"Cannot download '{repo}' from {hub} ({cause}). "
        "Check the network, or run `roundhouse pull` first where there is one."
    )
