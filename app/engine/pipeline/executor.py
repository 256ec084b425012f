"""Executors, which host a pipeline's stages: on threads here, and on Ray actors in `app.deployments`."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from app.config import GeneratorConfig
from app.engine.pipeline.stage import PipelineStage, StageInfo, StageInput, StageOutput
from app.models.interface import Logits

Result = TypeVar("Result")


class StageExecutor(Protocol):
    """A host for a pipeline's stages. No call blocks, and a dead stage's futures fail with `ReplicaLost`."""

    def load(self, index: int, layers: range) -> Future[StageInfo]: ...

    def call(self, index: int, method: Callable[..., Result], *args: Any) -> Future[Result]:
        """Run a `PipelineStage` method on one stage."""

    def forward(self, batch: StageInput) -> Future[Logits]:
        """Run `PipelineStage.forward` on each stage in turn, giving it the output of the one before."""

    def close(self) -> None: ...


class ThreadStageExecutor:
    """An executor that runs every stage on threads of this process."""

    def __init__(self, config: GeneratorConfig, folder: Path, threads: int) -> None:
        self.stages: dict[int, PipelineStage] = {}
        self._config, self._folder, self._threads = config, folder, threads
        self._pools = [ThreadPoolExecutor() for _ in config.pipeline_stages]

    def load(self, index: int, layers: range) -> Future[StageInfo]:
        def load_stage() -> StageInfo:
            config = self._config.on_stage(index)
            self.stages[index] = PipelineStage(config, self._folder, layers, config.threads or self._threads)
            return self.stages[index].info

        return self._pools[index].submit(load_stage)

    def call(self, index: int, method: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._pools[index].submit(method, self.stages[index], *args)

    def forward(self, batch: StageInput) -> Future[Logits]:
        def run_stage(stage: PipelineStage, upstream: Future[StageOutput] | None) -> Any:
            return stage.forward(batch, upstream.result() if upstream else None)

        output = self.call(0, run_stage, None)
        for index in range(1, len(self._pools)):
            output = self.call(index, run_stage, output)
        return output

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()
        self.stages.clear()
