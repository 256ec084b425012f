"""Runs a pipeline's stages as Ray actors, each in its own bundle of the replica's placement group."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from app import sources
from app.config import REGISTRY, GeneratorConfig, name_layers
from app.deployments.downloads import download_from_registry, start_loop
from app.deployments.resources import check_gpu, claim_resources, gpu_share, node_suffix
from app.errors import LoadError, ReplicaLost
from app.models.memory import check_fits

if TYPE_CHECKING:
    from app.engine.pipeline.stage import StageInfo, StageInput, StageOutput
    from app.models.interface import Logits

Result = TypeVar("Result")
_SPARE_THREADS = 8  # beside one for each step in flight: for adapters, and for `wait_forever`


def placement(config: GeneratorConfig, replica_cpus: float) -> dict[str, Any]:
    """The deployment's placement group options. Serve puts the replica itself in the first bundle."""
    bundles = [_bundle(config, index) for index in range(len(config.pipeline_stages))]
    return {
        "placement_group_bundles": [{"CPU": replica_cpus}, *bundles],
        # Stages on GPUs talk fastest within a node. On CPUs, only another node has more memory.
        "placement_group_strategy": "PACK" if any("GPU" in bundle for bundle in bundles) else "SPREAD",
        "health_check_period_s": 1,  # until Serve sees a loss, nobody knows that layers are missing
    }


def _bundle(config: GeneratorConfig, index: int) -> dict[str, float]:
    stage = config.pipeline_stages[index]
    gpus = float(config.on_stage(index).device == "cuda") if stage.num_gpus is None else stage.num_gpus
    return {"CPU": stage.num_cpus} | ({"GPU": gpus} if gpus else {}) | stage.resources


class StageActor:
    """The Ray actor that runs one stage."""

    def __init__(self, config: GeneratorConfig, revision: str | None, app: str) -> None:
        self._config, self._revision = config, revision
        download_from_registry(lambda: serve.get_deployment_handle(REGISTRY, app), start_loop())
        self._threads = claim_resources(config.threads)

        from app.engine.pipeline.stage import PipelineStage  # now, while the replica imports torch as well

        self._build = PipelineStage

    def check_fit(self, index: int) -> None:
        self._name = f"Stage {index + 1} of {len(self._config.pipeline_stages)}"
        try:
            check_fits(self._config, {self._config.source: self._revision}, {index: gpu_share()})
        except LoadError as error:
            raise self._with_location(error) from None

    def load(self, layers: range) -> "StageInfo":
        self._name = f"The stage of layers {name_layers(layers)}"
        try:
            folder = sources.fetch(self._config.source, self._revision)
            self._stage = self._build(self._config, folder, layers, self._threads)
        except LoadError as error:
            raise self._with_location(error) from None
        return self._stage.info

    def call(self, method: Callable[..., Result], *args: Any) -> Result:
        try:
            return method(self._stage, *args)
        except LoadError as error:
            raise self._with_location(error) from None

    def forward(self, work: "StageInput", upstream: "StageOutput | None") -> "StageOutput":
        return self._stage.forward(work, upstream)

    def wait_forever(self) -> None:
        """Never return, so that the caller learns at once when this actor dies, even in an idle pipeline."""
        with suppress(RuntimeError):
            while True:
                check_gpu()
                time.sleep(1)
        os._exit(1)  # only a new process can use the GPU again

    def _with_location(self, error: LoadError) -> LoadError:
        return LoadError(f"{self._name}{node_suffix()}: {error.message}")


class RayStageActors:
    """Starts and calls a pipeline's stage actors. The replica owns them, so they die with it."""

    def __init__(self, config: GeneratorConfig, revision: str | None) -> None:
        self._on_loss: Callable[[ReplicaLost], None] | None = None
        self._actors = [_start(config, index, revision) for index in range(len(config.pipeline_stages))]
        self._loads: dict[str, Future[StageInfo]] = {}

    @property
    def missing(self) -> tuple[str, ...]:
        """The layers of the stages that are still loading."""
        return tuple(layers for layers, load in list(self._loads.items()) if not load.done())

    def check_fit(self) -> None:
        """Raise a `LoadError` if a stage's weights cannot fit the node that it was placed on."""
        checks = [
            self._wrap_future(actor.check_fit.remote(index)) for index, actor in enumerate(self._actors)
        ]
        for check in checks:
            check.result()

    def watch(self, on_loss: Callable[[ReplicaLost], None]) -> None:
        """Call `on_loss` when a stage dies, before any other caller learns of it."""
        self._on_loss = on_loss
        for actor, layers in zip(self._actors, self._loads, strict=True):
            self._wrap_future(actor.wait_forever.remote(), f"The stage of layers {layers}")

    def load(self, index: int, layers: range) -> Future["StageInfo"]:
        actor, name = self._actors[index], name_layers(layers)
        self._loads[name] = self._wrap_future(actor.load.remote(layers), f"The stage of layers {name}")
        return self._loads[name]

    def call(self, index: int, method: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._wrap_future(self._actors[index].call.remote(method, *args))

    def forward(self, work: "StageInput") -> Future["Logits"]:
        """Run a step through all stages. They pass references on, so activations never come back here."""
        output: Any = None
        for actor in self._actors:
            output = actor.forward.remote(work, output)
        return self._wrap_future(output)

    def close(self) -> None:
        self._on_loss = None
        for actor in self._actors:
            ray.kill(actor)

    def _wrap_future(self, reference: Any, who: str = "A stage") -> Future[Any]:
        """A future for a Ray call, with our errors in place of Ray's."""
        future = Future[Any]()

        def copy_result(call: Future[Any]) -> None:
            error = call.exception()
            cause = error.cause if isinstance(error, RayTaskError) else error
            if cause is None:
                future.set_result(call.result())
            elif isinstance(cause, RayError):
                lost = ReplicaLost(f"{who} died.")
                if on_loss := self._on_loss:
                    on_loss(lost)
                future.set_exception(lost)
            else:
                future.set_exception(cause)

        reference.future().add_done_callback(copy_result)
        return future


def _start(config: GeneratorConfig, index: int, revision: str | None) -> Any:
    bundle, group = _bundle(config, index), ray.util.get_current_placement_group()
    assert group is not None
    actor = ray.remote(StageActor).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        max_concurrency=len(config.pipeline_stages) + _SPARE_THREADS,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index + 1),
    )
    return actor.remote(config.on_stage(index), revision, serve.get_replica_context().app_name)
