"""One client for the whole process, chosen by its environment."""

import os
import threading
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from app.client.local import LocalClient, Location
from app.config import QueueConfig, parse_config
from app.config.document import BUILDER, invalid, read_document
from app.errors import ConfigError

_SERVER_ONLY_KEYS = {*QueueConfig.model_fields, "pipeline_stages", "capture"}
_lock = threading.Lock()
_shared: dict[int, tuple[LocalClient, object]] = {}  # by process, with the arguments that made it


def get_client(
    source: Location | None = None, adapters: Mapping[str, Any] | None = None, **settings: Any
) -> LocalClient:
    """Return the process's shared client, which the first call creates.

    Without a `source`, it has the generator that `roundhouse serve` would run. `ROUNDHOUSE_ADAPTER` names its
    default adapter.
    """
    given = (source, adapters, settings)
    with _lock:
        client, made_with = _shared.get(os.getpid(), (None, None))
        if client is None or client.closed:
            arguments: dict[str, Any] = _configured_generator() if source is None else {"source": source}
            arguments |= {"default_adapter": os.environ.get("ROUNDHOUSE_ADAPTER") or None} | settings
            if adapters is not None:
                arguments["adapters"] = adapters
            client = LocalClient(**arguments)
            _shared[os.getpid()] = client, deepcopy(given)
        elif given not in (made_with, (None, None, {})):
            raise ConfigError(
                "The shared client was made with other arguments. Close it, or use LocalClient."
            )
        return client


def _configured_generator() -> dict[str, Any]:
    """The config file's first generator, as arguments for `LocalClient`."""
    document, title = read_document(None)
    applications = document.get("applications")
    for index, application in enumerate(applications if isinstance(applications, list) else []):
        if isinstance(application, dict) and application.get("import_path") == BUILDER:
            try:
                config = parse_config(application.get("args", {}))
            except ConfigError as error:
                lines = error.message.splitlines()
                raise invalid(title, [f"applications.{index}.{line}" for line in lines]) from None
            for name, model in config.generators.items():
                return {"name": name} | model.model_dump(exclude_unset=True, exclude=_SERVER_ONLY_KEYS)
    raise ConfigError(f"{title} has no generator. Add one, or give `get_client` a source.")
