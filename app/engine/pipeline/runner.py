"""The model runner for a pipeline, and the split of a model's layers into stages."""

import math
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from transformers import PreTrainedConfig

from app.config import GeneratorConfig, StageConfig, name_layers
from app.engine.model_runner import DecoderSpec, LogitsFuture
from app.engine.pipeline.executor import Result, StageExecutor
from app.engine.pipeline.stage import PipelineStage, StageInput
from app.errors import LoadError
from app.lora.loading import LoRAAdapter
from app.messages import AdapterFiles
from app.models.checkpoint import checkpoint_fingerprint, read_config, text_config
from app.models.interface import ModelInput
from app.models.registry import NATIVE_MODELS, native_class
from app.models.stages import stage_layers
from app.sources.steering_files import Direction


@dataclass(frozen=True)
class _AdapterReference:
    """A reference to an adapter's weights, which the stages keep for as long as this object lives."""

    id: int


class PipelineModelRunner:
    """A model runner whose layers are in pipeline stages. It holds no weights, and only directs them."""

    def __init__(self, config: GeneratorConfig, folder: Path, executor: StageExecutor) -> None:
        split = _split_layers(read_config(folder), config.pipeline_stages)
        loads = {name_layers(layers): executor.load(index, layers) for index, layers in enumerate(split)}
        fingerprint = checkpoint_fingerprint(folder)
        self.stages = {layers: load.result() for layers, load in loads.items()}
        for layers, stage in self.stages.items():
            if stage.checkpoint_fingerprint != fingerprint:
                raise LoadError(f"The stage of layers {layers} has other files in {config.source}.")

        self.spec = _merge_specs({layers: stage.spec for layers, stage in self.stages.items()})
        self.max_in_flight = len(split)
        self._executor = executor
        self._batch_ids, self._adapter_ids = count(), count()
        self._released_ids = SimpleQueue[int]()  # a finalizer may run on any thread, so it only queues the id

    def add_steering(self, directions: list[Direction]) -> None:
        self._call_all(PipelineStage.add_steering, directions)

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int = 0, num_states: int = 0
    ) -> list[str]:
        args = max_model_len, num_blocks, num_window_blocks, num_states, self.spec.block_size
        return list(chain(*self._call_all(PipelineStage.allocate_kv_cache, *args)))

    def execute_model(self, inputs: ModelInput) -> LogitsFuture:
        self._unload_released()
        # Block tables are copied, as the scheduler goes on changing them.
        spans = [
            replace(
                span,
                block_table=list(span.block_table),
                window_table=list(span.window_table),
                lora=span.lora and span.lora.id,
            )
            for span in inputs.spans
        ]
        return self._executor.forward(StageInput(next(self._batch_ids), inputs._replace(spans=spans)))

    def load_adapter(self, folder: Path, files: AdapterFiles) -> LoRAAdapter:
        wait(self._unload_released())  # first free the adapters that were evicted to make room
        reference = _AdapterReference(next(self._adapter_ids))
        release = weakref.finalize(reference, self._released_ids.put, reference.id)
        try:
            shards = self._call_all(PipelineStage.load_adapter, reference.id, files)
        except BaseException:
            release()  # the traceback would keep the reference, and with it the shards that did load
            raise
        return replace(shards[-1], lora=reference, nbytes=sum(shard.nbytes for shard in shards))

    def rest(self) -> None:
        pass  # a stage's threads fall asleep by themselves, sooner than a call would reach them

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._executor.close()

    def _call_all(self, method: Callable[..., Result], *args: Any) -> list[Result]:
        calls = self._broadcast(method, *args)
        wait(calls)  # wait for all before raising, or a slow stage's adapter would never be unloaded
        return [call.result() for call in calls]

    def _broadcast(self, method: Callable[..., Result], *args: Any) -> list[Future[Result]]:
        return [self._executor.call(index, method, *args) for index in range(len(self.stages))]

    def _unload_released(self) -> list[Future[None]]:
        calls = []
        with suppress(Empty):
            while True:
                calls += self._broadcast(PipelineStage.unload_adapter, self._released_ids.get_nowait())
        return calls


def _split_layers(model: PreTrainedConfig, stages: list[StageConfig]) -> list[range]:
    """Return each stage's layers: those that the config gives, or else an even split."""
    if not native_class(model):
        raise LoadError(
            f"`pipeline_stages` cannot split this '{model.model_type}' model. It takes those that the native "
            f"decoder runs: {', '.join(NATIVE_MODELS)}, with fixed rotary frequencies."
        )
    model = text_config(model)
    if getattr(model, "hidden_size_per_layer_input", 0) or getattr(model, "num_kv_shared_layers", 0):
        raise LoadError("`pipeline_stages` cannot split shared KV or per-layer embeddings.")
    total: int = model.num_hidden_layers
    split = stage_layers(stages, total)
    if (last := split[-1].stop - 1) != total - 1:
        raise LoadError(f"`pipeline_stages` ends at layer {last}, but this model's last is {total - 1}.")
    if len(stages) > total:
        raise LoadError(f"`pipeline_stages` has {len(stages)} stages, and this model only {total} layers.")
    return split


def _merge_specs(by_layers: dict[str, DecoderSpec]) -> DecoderSpec:
    """Return the spec of the whole model, given those of its stages."""
    specs = list(by_layers.values())
    mixed_dtype = ", ".join(f"{spec.dtype} in layers {layers}" for layers, spec in by_layers.items())
    kv_bytes = sum(spec.kv_bytes_per_token for spec in specs)
    # Every stage holds every token, so the one with room for the fewest decides.
    capacities = [
        s.available_bytes // max(1, s.kv_bytes_per_token) for s in specs if s.available_bytes is not None
    ]
    return replace(
        specs[0],
        num_parameters=sum(spec.num_parameters for spec in specs),
        block_size=math.lcm(*(spec.block_size for spec in specs)),
        kv_bytes_per_token=kv_bytes,
        window_bytes_per_token=sum(spec.window_bytes_per_token for spec in specs),
        sliding_window=max(spec.sliding_window for spec in specs),
        state_bytes=sum(spec.state_bytes for spec in specs),
        memory_bytes=min(spec.memory_bytes for spec in specs),
        available_bytes=min(capacities) * kv_bytes if len(capacities) == len(specs) else None,
        devices=tuple(dict.fromkeys(device for spec in specs for device in spec.devices)),
        dtype=specs[0].dtype if len({spec.dtype for spec in specs}) == 1 else mixed_dtype,
        kv_dtype="+".join(dict.fromkeys(spec.kv_dtype for spec in specs)),
        runtime="+".join(dict.fromkeys(spec.runtime for spec in specs)),
    )
