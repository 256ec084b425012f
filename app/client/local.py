"""`LocalClient`: the OpenAI SDK's own resources, served by an engine in this process."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, Self

import httpx2
from openai import OpenAI

from app import sources
from app.client.model_thread import LOCAL_KEY, ModelThread
from app.client.transport import InProcessTransport
from app.config import parse_config
from app.errors import ConfigError

Location = str | os.PathLike[str]


class LocalClient:
    """An OpenAI client whose model runs in this process.

    Requests go through the server's own routes and gateway, so they mean the same. Requests from several
    threads share a batch.
    """

    def __init__(
        self,
        source: Location,
        adapters: Mapping[str, Location | Mapping[str, Any]] | None = None,
        *,
        name: str = "base",
        default_adapter: str | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the keys of a generator in the config. Nothing is loaded until it is needed."""
        # Nobody else waits behind this caller, who may also load adapters from anywhere.
        model = {"kind": "generator", "max_queue_wait_s": 0} | settings | {"adapter_roots": ["/"]}
        model |= {"source": source, "adapters": adapters or {}}
        config = parse_config({"models": {name: _with_absolute_paths(model)}})
        self.name, self.default_model = name, default_adapter or name
        self._source = config.models[name].source
        preload = config.generators[name].preload
        for wanted in (self.default_model, *(() if isinstance(preload, bool) else preload)):
            if wanted not in config.owners and not settings.get("adapter_dir"):
                key = "`default_adapter` or ROUNDHOUSE_ADAPTER" if wanted == default_adapter else "`preload`"
                raise ConfigError(f"In {key}, {wanted!r} is none of: {', '.join(config.owners)}.")

        self._engine_thread, self._adapter_lock = ModelThread(config), threading.Lock()
        transport = InProcessTransport(self._engine_thread)
        # The engine lasts as long as the transport, because `client.chat` may outlive `self`.
        weakref.finalize(transport, self._engine_thread.stop)
        self.openai = OpenAI(
            base_url="http://roundhouse/v1",
            api_key=LOCAL_KEY,
            max_retries=0,
            timeout=None,
            http_client=httpx2.Client(transport=transport, trust_env=False),
        )
        self.chat, self.completions = self.openai.chat, self.openai.completions
        self.responses, self.models = self.openai.responses, self.openai.models
        for resource in (self.chat.completions, self.completions, self.responses):
            for method in {"create", "parse", "stream"} & set(dir(resource)):
                setattr(resource, method, _with_default_model(getattr(resource, method), self.default_model))

    def warm_up(self, wait: bool = False) -> Self:
        """Begin to load in the background. With `wait`, return once it is loaded, or raise the cause."""
        load_ended = self._engine_thread.load(awaited=wait)
        if wait:
            load_ended.wait()
            self._engine_thread.ready()
        return self

    def describe(self) -> dict[str, Any]:
        """Return the model's state without waiting or starting a load. What is not yet known is None."""
        state, loaded = self._engine_thread.state, self._engine_thread.loaded
        info = loaded and loaded.backend.generator.info
        return {
            "source": self._source,
            "default_model": self.default_model,
            "state": state,
            "ready": state == "ready",
            "load_seconds": loaded and loaded.seconds,
            "load_error": self._engine_thread.error,
            **{key: getattr(info, key, None) for key in ("device", "dtype", "runtime", "fingerprint")},
            "warnings": loaded.backend.warnings() if loaded else [],
            "models": loaded and loaded.backend.gateway.view.names,
            "engine": loaded and loaded.backend.generator.stats(),
        }

    def load_adapter(self, name: str, source: Location, *, ignore_base_mismatch: bool = False) -> str:
        """Add or replace an adapter, and return its fingerprint. Running requests end on the old weights."""
        body = {"lora_name": name, "lora_path": _absolute(source), "load_inplace": True}
        body["ignore_base_mismatch"] = ignore_base_mismatch
        with self._adapter_lock:
            reply: Any = self.openai.post("/load_lora_adapter", body=body, cast_to=object)
        return str(reply["fingerprint"])

    def unload_adapter(self, name: str) -> None:
        self.openai.post("/unload_lora_adapter", body={"lora_name": name}, cast_to=object)

    @property
    def closed(self) -> bool:
        return self._engine_thread.state == "closed"

    def close(self) -> None:
        """End the open requests and free the model."""
        self._engine_thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _with_default_model(method: Callable[..., Any], default: str) -> Callable[..., Any]:
    @wraps(method)
    def call(*, model: str | None = None, **parameters: Any) -> Any:
        return method(model=default if model is None else model, **parameters)

    return call


def _with_absolute_paths(value: Any, key: str = "") -> Any:
    """Make the settings' paths absolute, as the working folder may have changed by the time of the load."""
    if isinstance(value, Mapping):
        return {
            k: _with_absolute_paths(v, "source" if key in ("adapters", "steering") else k)
            for k, v in value.items()
        }
    if key in ("adapter_dir", "path") and isinstance(value, str):
        return _absolute(Path(value))
    if key == "mtp" and str(value).endswith(".safetensors"):
        return _absolute(Path(value))
    return (
        _absolute(value)
        if key in ("source", "draft_model", "mtp") or isinstance(value, os.PathLike)
        else value
    )


def _absolute(source: Any) -> Any:
    is_path = isinstance(source, os.PathLike) or (
        source and isinstance(source, str) and sources.is_local(source)
    )
    return str(Path(os.path.expanduser(source)).absolute()) if is_path else source  # noqa: PTH111  (it never raises)
