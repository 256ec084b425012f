"""The servers that are compared. Each is asked to serve the same weights, in the way that suits it best."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from benchmarks import servers
from benchmarks.inputs import ENCODER, VISION, random_adapters
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.shapes import SHAPES, checkpoint, quantized_checkpoint
from tests.load import Body
from tests.servers import free_port


@dataclass(frozen=True)
class Setup:
    model: str
    adapters: int = 0
    int8: bool = False
    gguf: str | None = None  # the type of a file that all servers read
    slots: int = 16  # for a server that must set them aside beforehand,
    context: int = 256  # each with room for so many tokens
    needs_api: bool = False  # whether its requests ask for more than greedy tokens
    own_format: str | None = None  # one that no peer reads, which Roundhouse takes in place of `gguf`

    @property
    def source(self) -> str:
        return checkpoint(self.model)

    @property
    def file_type(self) -> str:
        """The type of the GGUF file that a peer reads."""
        return self.gguf or ("q8_0" if self.int8 else "f16")

    @property
    def is_short(self) -> bool:
        return self.context <= 256


@dataclass(frozen=True)
class Endpoint:
    url: str
    select: Callable[[int | None], Body]  # the request fields that choose an adapter, or the bare model
    memory: Callable[[], dict[str, float]]
    suspended: Callable[[], AbstractContextManager[None]] = nullcontext


class Contender(Protocol):
    name: str

    def can_serve(self, setup: Setup) -> bool:
        return True

    def serve(self, setup: Setup) -> AbstractContextManager[Endpoint]: ...


@dataclass(frozen=True)
class Roundhouse(Contender):
    llama_cpp: LlamaCpp | None = None  # makes the GGUF files
    name = "Roundhouse"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        with servers.roundhouse(servers.application({"base": self._model(setup)})) as server:
            yield Endpoint(server.url, _by_name("base"), server.memory, server.suspended)

    def _model(self, setup: Setup) -> dict[str, Any]:
        int8 = {"quantization": "int8"} if setup.int8 else {}
        if setup.model == ENCODER:
            return {"kind": "embedder", "source": setup.model} | int8
        adapters = random_adapters(setup.model, setup.adapters) if setup.adapters else {}
        file = self.llama_cpp.model(setup.source, setup.gguf) if setup.gguf and self.llama_cpp else None
        source = (
            quantized_checkpoint(setup.model, setup.own_format) if setup.own_format else file or setup.source
        )
        # Random weights repeat themselves, so prompt lookup would flatter us.
        speculation = {"speculation": False} if setup.model in SHAPES else {}
        return servers.generator(str(source), adapters, **int8, **speculation)


@dataclass(frozen=True)
class Running(Contender):
    """Any running OpenAI-compatible server, with the model under its hub id and adapters `lora0` and up."""

    url: str
    name = "peer"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        yield Endpoint(self.url, _by_name(setup.model), dict)


@dataclass(frozen=True)
class LlamaServer(Contender):
    llama_cpp: LlamaCpp
    server: Path
    options: list[str]
    name = "llama.cpp"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        port, model = free_port(), self.llama_cpp.model(setup.source, setup.file_type)
        command = [self.server, "--host", "127.0.0.1", "--port", port, "--model", model]
        command += ["--threads", servers.CORES, "--cache-ram", 0, "--jinja", *self.best_options(setup)]
        command += ["--parallel", setup.slots, "--ctx-size", setup.slots * setup.context]
        if setup.model == VISION:
            command += ["--mmproj", self.llama_cpp.mmproj(setup.model)]
        for folder in (random_adapters(setup.model, setup.adapters) if setup.adapters else {}).values():
            command += ["--lora", self.llama_cpp.adapter(setup.model, folder)]

        def select(adapter: int | None) -> Body:
            scales = [{"id": index, "scale": int(index == adapter)} for index in range(setup.adapters)]
            return {"lora": scales} if scales else {}

        with servers.running([*map(str, command), *self.options], port, "/health") as server:
            yield Endpoint(server.url, select, server.memory, server.suspended)

    def best_options(self, setup: Setup) -> list[str]:
        if setup.model == ENCODER:
            return ["--offline", "--embeddings"]
        return ["--offline", *(["--flash-attn", "on", "--kv-unified"] if setup.is_short else [])]


class IkLlamaServer(LlamaServer):
    """The server of ik_llama.cpp, a fork of llama.cpp. A request cannot choose an adapter."""

    name = "ik_llama.cpp"

    def can_serve(self, setup: Setup) -> bool:
        # It does not read the fused projections that llama.cpp's converter writes for Qwen3.5.
        return not setup.adapters and setup.model not in (ENCODER, VISION, "Qwen3.5-0.8B")

    def best_options(self, setup: Setup) -> list[str]:
        return ["--log-disable", *(["--run-time-repack"] if setup.is_short else [])]


@dataclass(frozen=True)
class OpenVino(Contender):
    """OpenVINO GenAI, which reads the GGUF files of some dense families, but no adapter for them."""

    llama_cpp: LlamaCpp
    python: Path
    name = "OpenVINO"

    def can_serve(self, setup: Setup) -> bool:
        is_known = "SmolLM2" in setup.model or setup.model == "Qwen3-4B"
        return is_known and not setup.adapters and not setup.needs_api

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        port, model = free_port(), self.llama_cpp.model(setup.source, setup.file_type)
        command = [self.python, Path(__file__).with_name("openvino_server.py"), model, port]
        with servers.running([*map(str, command)], port, "/") as server:
            yield Endpoint(server.url, lambda _: {}, server.memory, server.suspended)


def _by_name(base: str) -> Callable[[int | None], Body]:
    return lambda adapter: {"model": base if adapter is None else f"lora{adapter}"}
