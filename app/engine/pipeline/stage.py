"""One pipeline stage: a range of layers, with their KV cache and their shard of each adapter."""

import logging
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from app import sources
from app.config import GeneratorConfig
from app.engine.model_runner import DecoderSpec, add_steering, checkpoint_kernels
from app.errors import ModelFault, OutOfMemory, RoundhouseError
from app.kernels.interface import Span
from app.kernels.memory import trim_heap, weight_nbytes
from app.lora.loading import LoRAAdapter, load_adapter
from app.messages import AdapterFiles
from app.models.checkpoint import checkpoint_fingerprint
from app.models.interface import LoadOptions, ModelInput
from app.models.lora_weights import LoRAWeights
from app.models.registry import load_native_decoder
from app.sources.adapter_files import adapter_folder, check_content
from app.sources.steering_files import Direction

logger = logging.getLogger(__name__)

Activations = NDArray[np.float32]  # [tokens, hidden], or logits; float32 holds any stage's dtype exactly
StageOutput = Activations | RoundhouseError


@dataclass(frozen=True)
class StageInput:
    """A batch, as it is sent to every stage."""

    batch_id: int  # consecutive from 0
    inputs: ModelInput  # the `lora` of each span is an adapter id


@dataclass(frozen=True)
class StageInfo:
    """What a stage reports once it has loaded its layers."""

    spec: DecoderSpec
    checkpoint_fingerprint: str  # of the files that it found on its own node
    weight_bytes: int


class PipelineStage:
    """A worker that runs a range of a model's layers. Its methods may be called on many threads at once."""

    def __init__(self, config: GeneratorConfig, folder: Path, layers: range, threads: int) -> None:
        kernels = checkpoint_kernels(config, folder, threads)
        self._decoder = decoder = load_native_decoder(
            folder, kernels, layers, LoadOptions.from_config(config)
        )
        spec = DecoderSpec.from_decoder(decoder)
        self.info = StageInfo(spec, checkpoint_fingerprint(folder), weight_nbytes(decoder.modules))
        self.adapters: dict[int, LoRAWeights] = {}  # by adapter id
        self._block_ratio = 1  # this stage's KV blocks in one of the pipeline's, which may be larger
        self._batch_order, self._next_batch_id = threading.Condition(), 0

    def add_steering(self, directions: list[Direction]) -> None:
        add_steering(self._decoder, directions)

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int, num_states: int, block_size: int
    ) -> list[str]:
        self._block_ratio = ratio = block_size // self._decoder.kernels.block_size
        self._decoder.allocate_kv_cache(
            max_model_len, num_blocks * ratio, num_window_blocks * ratio, num_states
        )
        return self._decoder.kernels.warnings

    def load_adapter(self, adapter_id: int, files: AdapterFiles) -> LoRAAdapter:
        """Load this stage's shard of an adapter. The weights stay here, so the result has no `lora`."""
        folder = sources.fetch_adapter(files)
        adapter = load_adapter(adapter_folder(folder), self._decoder)
        check_content(folder, files)
        self.adapters[adapter_id] = adapter.lora
        trim_heap()  # the other stages' shards were read too
        return replace(adapter, lora=None)

    def unload_adapter(self, adapter_id: int) -> None:
        self.adapters.pop(adapter_id, None)

    def forward(self, batch: StageInput, upstream: StageOutput | None) -> StageOutput:
        """Run a batch through this stage's layers, starting from the previous stage's output.

        Batches run in order however they arrive, as each needs the KV of the last and may reuse its blocks.
        An error is passed on as a value, so that the later stages do not wait for its batch for ever.
        """
        with self._batch_order:
            self._batch_order.wait_for(lambda: self._next_batch_id == batch.batch_id)
            self._next_batch_id += 1
            self._batch_order.notify_all()
            try:
                output = (
                    upstream
                    if isinstance(upstream, RoundhouseError)
                    else self._compute(batch.inputs, upstream)
                )
            except torch.OutOfMemoryError as error:
                output = OutOfMemory(f"Generation failed: {error!r}")
            except Exception as error:
                logger.exception("A step failed")
                output = ModelFault(f"Generation failed: {error!r}")
        if isinstance(output, RoundhouseError) and self._decoder.is_last:
            raise output
        return output

    def _compute(self, inputs: ModelInput, hidden: Activations | None) -> Activations:
        k, rows = self._decoder.kernels, None
        if hidden is not None:
            rows = k.from_torch(torch.tensor(hidden, dtype=k.activation_dtype, device=k.device))
        spans = [self._local_span(span) for span in inputs.spans]
        return k.to_numpy(self._decoder.forward_on_device(inputs._replace(spans=spans), rows))

    def _local_span(self, span: Span) -> Span:
        """Translate a span's block tables and adapter id into this stage's own blocks and weights."""
        ratio = self._block_ratio
        blocks, window_blocks = (
            [block * ratio + offset for block in table for offset in range(ratio)]
            for table in (span.block_table, span.window_table)
        )
        lora = None if span.lora is None else self.adapters[span.lora]
        return replace(span, block_table=blocks, window_table=window_blocks, lora=lora)
