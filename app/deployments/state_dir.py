"""The registry's `state_dir` on a Ray cluster: which folder it is, and whether it can be trusted to last."""

import logging
import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from app.config import Config
from app.deployments.storage import start_storage
from app.registry.state_dir import SERVER_ID, StateDirLock, default_state_dir
from app.registry.storage import StorageReport

logger = logging.getLogger("ray.serve")
# Our image sets the first, and KubeRay the second.
_CONTAINER_VARIABLES = ("ROUNDHOUSE_IN_CONTAINER", "RAY_USAGE_STATS_KUBERAY_IN_USE")


def serve_run_origin() -> str:
    """Return the config file of the `serve run` that started this Ray, or else "cluster".

    Serve does not tell an application its file, so this reads the command lines of our parent processes.
    """
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            words = list(pairwise(process.cmdline()))
            if any((Path(first).name, second) == ("serve", "run") for first, second in words):
                for flag, word in words:
                    if word.endswith((".yaml", ".yml")) and "--runtime-env" not in (flag, word.split("=")[0]):
                        return os.path.normpath(Path(process.cwd(), word))
    return "cluster"


class RegistryFolder:
    """The `state_dir` of an application, which is held for as long as the registry's process lives."""

    def __init__(self, config: Config, origin: str, application: str) -> None:
        self._config, self._storage = config, None
        self._is_default = config.state_dir is None
        self.path = Path(config.state_dir or default_state_dir(origin, application)).expanduser().absolute()
        server = os.environ.get(SERVER_ID) or ray.get_runtime_context().get_session_name()
        self._lock = StateDirLock(self.path, f"{server}/{application}")
        logger.info("The state is kept in %s", self.path)

    def why_not_lasting(self) -> str | None:
        """Explain why what is saved here would be lost, if it would. This can ask the head node and block."""
        if "runtime_resources" in self.path.parts:
            cause = "is inside the `working_dir`, which Ray deletes"
            remedy = "Set `state_dir` to an absolute path."
        elif any(map(os.environ.get, _CONTAINER_VARIABLES)) and _is_on_root_file_system(self.path):
            cause = "ends with this container"
            remedy = "Mount a volume there, or set `state_dir` to a folder on one."
        elif self._is_default and len(ray.nodes()) > 1:
            cause = "is on only one of the cluster's nodes"
            remedy = "Set `state_dir` to a folder on storage that they share."
        else:
            return None
        return f"Changes and uploads are refused, as they would be lost: {self.path} {cause}. {remedy}"

    def storage_actor(self, not_lasting: str | None) -> Any:
        self._storage = self._storage or start_storage(self._config, self.path, not_lasting)
        return self._storage

    async def scan_storage(self, not_lasting: str | None) -> StorageReport | None:
        try:
            report: StorageReport = await self.storage_actor(not_lasting).scan.remote(not_lasting)
        except RayError:  # Ray restarts it
            return None
        return report


def _is_on_root_file_system(folder: Path) -> bool:
    return not any(map(os.path.ismount, (folder.resolve(), *folder.resolve().parents[:-1])))
