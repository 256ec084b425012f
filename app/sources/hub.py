"""Calls the Hugging Face Hub, and turns each failure into a one-line LoadError with a cause and a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from app.errors import LoadError

# Enough to load any model that we serve, and none of the ONNX, TensorFlow or training copies beside it.
_ALLOW_PATTERNS = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.py", "adapter_model.bin"]
_IGNORE_PATTERNS = ["onnx/*", "openvino/*", "original/*", "checkpoint-*", "consolidated*"]

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class _HubApi(huggingface_hub.HfApi):
    """An HfApi with a timeout. Without one it hangs on a hub that accepts a connection and never replies."""

    def repo_info(self, *args: Any, **options: Any) -> Any:
        options["timeout"] = constants.HF_HUB_ETAG_TIMEOUT
        return super().repo_info(*args, **options)


def resolve(repo: str, revision: str | None) -> str:
    """Return the commit that a revision points to."""
    with _hub_errors(repo, revision):
        offline = constants.HF_HUB_OFFLINE  # passed on, or the library warns that it is offline
        return _HubApi().resolve_revision(repo, revision=revision, local_files_only=offline).resolved


def download(repo: str, file: str, revision: str | None, cached_only: bool = False) -> Path:
    """Return the path of `file` or, if that is empty, of a folder with all that the model needs."""
    options: dict[str, Any] = {"local_files_only": True} if cached_only else {}
    with _hub_errors(repo, revision, file):
        if file:
            return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision, **options))
        snapshot = partial(
            huggingface_hub.snapshot_download,
            repo,
            revision=revision,
            ignore_patterns=_IGNORE_PATTERNS,
            **options,
        )
        folder = Path(snapshot(allow_patterns=_ALLOW_PATTERNS))
        if pickles := _pickle_patterns(folder):
            snapshot(allow_patterns=pickles)
        return folder


def download_config(repo: str, revision: str | None) -> Path:
    """Download `config.json` alone. As a part of a snapshot, it does not pass for the whole model later."""
    with _hub_errors(repo, revision):
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=["config.json"])
    return Path(folder) / "config.json"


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
    # These two only say that the cache had no copy either, so their cause is the real failure.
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
