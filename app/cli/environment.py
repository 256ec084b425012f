"""The environment of a local Ray: fast, on loopback, and silent towards the outside."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants as hub

from app.sources import cache_folder

# The user's own environment overrides these.
_TUNING = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # That mode limits messages between deployments to 4 MiB, which a reply of embeddings can exceed.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    # It also opens ports for a load balancer that is not there, and delays a shutdown for it.
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # It would hold back a traceback until a thousand more lines are logged.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # The controller's loop, ten times a second by default, takes CPU from the models even when idle.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    # Under `uv run`, Ray would upload the folder and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_PRIVACY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node's address on loopback
}
_BOOTSTRAP = "ray_bootstrap_config.yaml"


def private_home(folder: Path) -> dict[str, str]:
    """Make `folder` a home for Ray, and give the variables that move Ray into it.

    Ray asks three cloud metadata addresses where it runs, even with usage statistics off, unless its home
    holds a bootstrap file. The rest of the real home is linked in, so that `~` still means what it did.
    """
    for entry in Path.home().glob("*"):
        if entry.name not in (_BOOTSTRAP, ".ray"):
            (folder / entry.name).symlink_to(entry)
    (folder / _BOOTSTRAP).write_text("{}")
    caches = {"HF_HOME": hub.HF_HOME, "ROUNDHOUSE_CACHE": str(cache_folder(""))}  # they may not exist yet
    return _PRIVACY | caches | {"HOME": str(folder)}


@contextmanager
def local_ray_environment() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="roundhouse-") as home:
        os.environ.update(_TUNING | dict(os.environ) | private_home(Path(home)))
        yield
