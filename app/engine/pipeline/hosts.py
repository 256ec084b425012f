"""Where stages run. A server gives each a Ray actor; in a plain process, threads do."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from app.config import GeneratorConfig
from app.engine.pipeline.stage import Loaded, Output, Stage, Work
from app.models.interface import Logits

Result = TypeVar("Result")


class Hosts(Protocol):
    """No call waits. If a host has died, the future fails with `ReplicaLost`."""

    def load(self, index: int, layers: range) -> Future[Loaded]: ...

    def call(self, index: int, method: Callable[..., Result], *args: Any) -> Future[Result]:
        """Run a method of a `Stage`."""

    def relay(self, work: Work) -> Future[Logits]:
        """Run `Stage.forward` on each in turn, with the output of the one before."""

    def close(self) -> None: ...


class Threads:
    def __init__(self, config: GeneratorConfig, folder: Path, threads: int) -> None:
        self.stages: dict[int, Stage] = {}
        self._config, self._folder, self._threads = config, folder, threads
        self._pools = [ThreadPoolExecutor() for _ in config.pipeline_stages]

    def load(self, index: int, layers: range) -> Future[Loaded]:
        def build() -> Loaded:
            config = self._config.on_stage(index)
            self.stages[index] = Stage(config, self._folder, layers, config.threads or self._threads)
            return self.stages[index].loaded

        return self._pools[index].submit(build)

    def call(self, index: int, method: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._pools[index].submit(method, self.stages[index], *args)

    def relay(self, work: Work) -> Future[Logits]:
        def forward(stage: Stage, upstream: Future[Output] | None) -> Output:
            return stage.forward(work, upstream.result() if upstream else None)

        output: Any = None
        for index in range(len(self._pools)):
            output = self.call(index, forward, output)
        logits: Future[Logits] = output
        return logits

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()
        self.stages.clear()
