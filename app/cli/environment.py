"""The environment variables of a local Ray: tuned for speed, on loopback, and with no outside calls."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants as hub

from app.registry.state_dir import data_folder
from app.sources import cache_folder

# The user's own environment overrides these.
_TUNING = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # Throughput mode limits messages between deployments to 4 MiB, which a reply of embeddings can exceed.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    # It also opens ports for an external load balancer. `direct_ingress_variables` turns this back on.
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # Its log buffer would hold back a traceback until a thousand more lines are logged.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # An idle Ray would poll, and collect metrics and events that only its dashboard reads.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_get_check_signal_interval_milliseconds": "1000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_event_stats": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "5000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # End a worker process that has waited for 8 s without becoming a replica. Each takes 90 MB.
    "RAY_num_workers_soft_limit": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "8000",
    # At Ray's default of 15, the replicas would starve beside any busy program.
    "RAY_worker_niceness": "0",
    # Make Ray's agents end with the raylet, even after a SIGKILL.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    # Under `uv run`, Ray would upload the folder and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Import our `app` before a worker puts the working folder, which may have its own, first on its path.
    "RAY_preload_python_modules": "app,ray.serve",
}
_PRIVACY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node's address on loopback
}
_BOOTSTRAP = "ray_bootstrap_config.yaml"


def direct_ingress_variables(port: int) -> dict[str, str]:
    """Return the variables that make a single ingress replica listen on `port` itself, with no proxy."""
    return {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "app.deployments.ray_patches.run_without_proxy",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        # When the replica dies, its replacement must be able to take the same port immediately.
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
    }


def private_home(folder: Path) -> dict[str, str]:
    """Set up `folder` as Ray's home folder, and return the variables that make Ray use it.

    Unless its home holds a bootstrap file, Ray contacts three cloud metadata addresses, even with usage
    statistics off. The rest of the real home is linked in, so that paths under `~` still work.
    """
    for entry in Path.home().glob("*"):
        if entry.name not in (_BOOTSTRAP, ".ray"):
            (folder / entry.name).symlink_to(entry)
    (folder / _BOOTSTRAP).write_text("{}")
    (folder / ".ray").mkdir(mode=0o700, exist_ok=True)
    token = folder / ".ray/auth_token"  # Ray would make one too, but announce it at every start
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    # Name these folders explicitly. One that does not exist yet would be created in `folder`, and lost.
    lasting = {"HF_HOME": hub.HF_HOME, "ROUNDHOUSE_CACHE": cache_folder(""), "ROUNDHOUSE_DATA": data_folder()}
    return _PRIVACY | {name: str(path) for name, path in (lasting | {"HOME": folder}).items()}


@contextmanager
def local_ray_environment() -> Iterator[None]:
    """Set this process's environment for a local Ray. Enter it before importing Ray."""
    with tempfile.TemporaryDirectory(prefix="roundhouse-") as home:
        os.environ.update(_TUNING | dict(os.environ) | private_home(Path(home)))
        yield
