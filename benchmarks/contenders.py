"""The servers that are compared. Each is asked to serve the same weights, in the way that suits it best."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from app.sources import cache_folder, fetch
from benchmarks import servers
from benchmarks.inputs import ENCODER, random_adapters
from benchmarks.load import Body
from tests.servers import free_port


@dataclass(frozen=True)
class Setup:
    model: str
    adapters: int = 0
    int8: bool = False
    slots: int = 16  # for a server that must set them aside beforehand,
    context: int = 256  # each with room for so many tokens


@dataclass(frozen=True)
class Endpoint:
    url: str
    select: Callable[[int | None], Body]  # the request fields that choose an adapter, or the bare model
    memory_gb: Callable[[], float]
    suspended: Callable[[], AbstractContextManager[None]] = nullcontext


class Contender(Protocol):
    name: str

    def serve(self, setup: Setup) -> AbstractContextManager[Endpoint]: ...


class Roundhouse:
    name = "Roundhouse"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        if setup.model == ENCODER:
            model = {"kind": "embedder", "source": setup.model}
        else:
            adapters = random_adapters(setup.model, setup.adapters)
            model = servers.generator(setup.model, adapters, quantization="int8" if setup.int8 else None)
        with servers.roundhouse(servers.application({"base": model})) as server:
            yield Endpoint(server.url, _by_name("base"), server.memory_gb, server.suspended)


@dataclass(frozen=True)
class Running:
    """Any running OpenAI-compatible server, with the model under its hub id and adapters `lora0` and up."""

    url: str
    name = "peer"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        yield Endpoint(self.url, _by_name(setup.model), lambda: float("nan"))


@dataclass(frozen=True)
class LlamaServer:
    binary: Path
    source: Path  # its source tree, for the GGUF converters
    options: list[str]
    name = "llama-server"

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[Endpoint]:
        port, base = free_port(), fetch(setup.model)
        model = self._convert("convert_hf_to_gguf.py", setup.model, "q8_0" if setup.int8 else "f16", base)
        command = [self.binary, "--host", "127.0.0.1", "--port", port, "--model", model, "--offline"]
        command += ["--threads", servers.CORES, "--cache-ram", 0]
        command += ["--parallel", setup.slots, "--ctx-size", setup.slots * setup.context]
        if setup.model == ENCODER:
            command += ["--embeddings"]
        elif setup.context <= 256:
            command += ["--flash-attn", "on", "--kv-unified"]  # its quickest for short contexts
        for name, folder in (random_adapters(setup.model, setup.adapters) if setup.adapters else {}).items():
            adapter = self._convert(
                "convert_lora_to_gguf.py", f"{setup.model}-{name}", "f16", folder, "--base", base
            )
            command += ["--lora", adapter]

        def select(adapter: int | None) -> Body:
            return {
                "lora": [{"id": index, "scale": int(index == adapter)} for index in range(setup.adapters)]
            }

        with servers.running([*map(str, command), *self.options], port, "/health") as server:
            yield Endpoint(server.url, select, server.memory_gb, server.suspended)

    def _convert(self, script: str, name: str, kind: str, *arguments: Path | str) -> Path:
        path = cache_folder("benchmarks") / f"{Path(name).name}-{kind}.gguf"
        if not path.exists():
            draft = path.with_suffix(".part")
            command = [sys.executable, self.source / script, *arguments]
            run = subprocess.run(
                [*command, "--outtype", kind, "--outfile", draft], capture_output=True, text=True
            )
            if run.returncode:
                raise RuntimeError(f"{script} failed:\n{run.stderr[-2000:]}")
            draft.rename(path)
        return path


def _by_name(base: str) -> Callable[[int | None], Body]:
    return lambda adapter: {"model": base if adapter is None else f"lora{adapter}"}
