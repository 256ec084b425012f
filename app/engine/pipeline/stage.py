"""One stage: a run of layers, with their KV and their share of each adapter."""

import logging
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from app import sources
from app.config import GeneratorConfig
from app.engine.model_runner import Traits
from app.errors import ModelFault, OutOfMemory, RoundhouseError
from app.kernels import kernels_for
from app.kernels.interface import Span
from app.lora.loading import Adapter, load_adapter
from app.memory import trim_heap
from app.messages import AdapterFiles
from app.models.checkpoint import (
    Tensors,
    attention_shape,
    checkpoint_fingerprint,
    read_config,
    weight_files,
)
from app.models.footprint import bytes_held
from app.models.llama import NativeDecoder
from app.models.lora_weights import Delta
from app.sources.adapter_files import check_content

logger = logging.getLogger(__name__)

# What a stage hands on: a row for each token, or why there is none. Float32 holds any stage's dtype exactly.
Output = NDArray[np.float32] | RoundhouseError


@dataclass(frozen=True)
class Work:
    """What every stage is told of a step."""

    number: int
    tokens: list[int]
    spans: list[Span]  # the `lora` of each is the key of an adapter
    wanted: list[int]


@dataclass(frozen=True)
class Loaded:
    traits: Traits
    checkpoint: str  # the fingerprint of the files that it found
    weight_bytes: int


class Stage:
    """Its methods may be called on many threads at once."""

    def __init__(self, config: GeneratorConfig, folder: Path, layers: range, threads: int) -> None:
        model, tensors = read_config(folder), Tensors(weight_files(folder))
        kernels = kernels_for(config, threads, attention_shape(model))
        self._decoder = decoder = NativeDecoder(model, tensors, kernels, layers)
        self.loaded = Loaded(Traits.of(decoder), checkpoint_fingerprint(folder), bytes_held(decoder.modules))
        self.adapters: dict[int, Delta] = {}
        self._parts = 1  # of our kernels' blocks in one of the pipeline's
        self._turn, self._next_step = threading.Condition(), 0

    def allocate(self, positions: int, blocks: int, block_size: int) -> list[str]:
        self._parts = block_size // self._decoder.kernels.block_size
        self._decoder.allocate(positions, blocks * self._parts)
        return self._decoder.kernels.warnings

    def load_adapter(self, key: int, files: AdapterFiles) -> Adapter:
        """The weights stay here, so what it returns has none."""
        folder = sources.fetch(files.source, files.revision)
        adapter = load_adapter(folder, self._decoder)
        check_content(folder, files)
        self.adapters[key] = adapter.lora
        trim_heap()  # of the other stages' share of the file
        return replace(adapter, lora=None)

    def drop_adapter(self, key: int) -> None:
        self.adapters.pop(key, None)

    def forward(self, work: Work, upstream: Output | None) -> Output:
        """Steps run in order however they arrive, as each needs the KV of the last and may reuse its blocks.

        An error is handed on as a value, so that its step still takes its turn in the stages that follow.
        """
        with self._turn:
            self._turn.wait_for(lambda: self._next_step == work.number)
            self._next_step += 1
            self._turn.notify_all()
            try:
                output = upstream if isinstance(upstream, RoundhouseError) else self._compute(work, upstream)
            except torch.OutOfMemoryError as error:
                output = OutOfMemory(f"Generation failed: {error!r}")
            except Exception as error:
                logger.exception("A step failed")
                output = ModelFault(f"Generation failed: {error!r}")
        if isinstance(output, RoundhouseError) and self._decoder.is_last:
            raise output
        return output

    def _compute(self, work: Work, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        k = self._decoder.kernels
        rows = None if hidden is None else k.from_torch(torch.tensor(hidden, dtype=k.dtype, device=k.device))
        spans = [self._own(span) for span in work.spans]
        return k.to_numpy(self._decoder.compute(work.tokens, spans, work.wanted, rows))

    def _own(self, span: Span) -> Span:
        blocks = [block * self._parts + part for block in span.blocks for part in range(self._parts)]
        return replace(span, blocks=blocks, lora=None if span.lora is None else self.adapters[span.lora])
