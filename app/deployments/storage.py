"""The actor that runs the registry's storage."""

from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from app.config import Config
from app.errors import as_value
from app.registry.storage import Storage


class StorageActor(Storage):
    """`Storage` as a Ray actor. It returns an expected error as a value, as the controller does."""

    async def call(self, store: str, method: str, *args: Any) -> Any:
        return await as_value(super().call(store, method, *args))


def start_storage(config: Config, state_dir: Path, not_lasting: str | None) -> Any:
    """Start the actor on this node, which may be the only one with `state_dir`. It ends with this process."""
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(StorageActor).options(num_cpus=0, max_restarts=-1, scheduling_strategy=this_node)
    return actor.remote(config, state_dir, not_lasting)
