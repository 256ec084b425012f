"""The servers that are compared. Each is asked to serve the same weights, in the way that suits it best."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from benchmarks import servers
from benchmarks.inputs import ENCODER, random_adapters
from benchmarks.llama_cpp import LlamaCpp
from tests.load import Body
from tests.servers import free_port


@dataclass(frozen=True)
class Setup:
    model: str
    adapters: int = 0
    int8: bool = False
    gguf: str | None = None  # the type of a file that both servers read
    slots: int = 16  # for a server that must set them aside beforehand,
    context: int = 256  # each with room for so many tokens


@dataclass(frozen=True)
class Endpoint:
    url: str
    select: Callable[[int | None], Body]  # the request fields that choose an adapter, or the bare model
    memory: Callable[[], dict[str, float]]
    suspended: Callable[[], AbstractContextManager[None]] = nullcontext


class Contender(Protocol):
    name: str

    def serve(self, setup: Setup) -> AbstractContextManager[Endpoint]: ...


@dataclass(frozen=True)
class Roundhouse:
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
        file = self.llama_cpp.model(setup.model, setup.gguf) if setup.gguf and self.llama_cpp else None
        return servers.generator(str(file or setup.model), adapters, **int8)


@dataclass(frozen=True)
class Running:
    """Any running OpenAI-compatible server, with the model under its hub id and adapters `lora0` and up."""

    url: str
    name = "peer"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        yield Endpoint(self.url, _by_name(setup.model), dict)


@dataclass(frozen=True)
class LlamaServer:
    llama_cpp: LlamaCpp
    options: list[str]
    name = "llama-server"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        port, model = (
            free_port(),
            self.llama_cpp.model(setup.model, setup.gguf or ("q8_0" if setup.int8 else "f16")),
        )
        command = [
            self.llama_cpp.server,
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--model",
            model,
            "--offline",
        ]
        command += ["--threads", servers.CORES, "--cache-ram", 0]
        command += ["--parallel", setup.slots, "--ctx-size", setup.slots * setup.context]
        if setup.model == ENCODER:
            command += ["--embeddings"]
        elif setup.context <= 256:
            command += ["--flash-attn", "on", "--kv-unified"]  # its quickest for short contexts
        for folder in (random_adapters(setup.model, setup.adapters) if setup.adapters else {}).values():
            command += ["--lora", self.llama_cpp.adapter(setup.model, folder)]

        def select(adapter: int | None) -> Body:
            return {
                "lora": [{"id": index, "scale": int(index == adapter)} for index in range(setup.adapters)]
            }

        with servers.running([*map(str, command), *self.options], port, "/health") as server:
            yield Endpoint(server.url, select, server.memory, server.suspended)


def _by_name(base: str) -> Callable[[int | None], Body]:
    return lambda adapter: {"model": base if adapter is None else f"lora{adapter}"}
