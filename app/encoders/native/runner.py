"""Runs the rows of a base model and of all its adapters in the same forward passes."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np
import torch

from app.encoders.executor import ForwardExecutor, is_side_by_side
from app.encoders.micro_batches import FloatArray, token_budget
from app.encoders.native.backbone import Backbone
from app.encoders.native.batch import EncoderBatch
from app.encoders.native.heads import Sequences
from app.encoders.runner import EncoderRow, Runner
from app.kernels.encoder import EncoderKernels


class NativeRunner(Runner[EncoderRow]):
    """A runner for a backbone. Rows that differ only in their head share their hidden states."""

    def __init__(self, backbone: Backbone, threads: int) -> None:
        kernels = backbone.kernels
        # Torch gets one thread beside the Numba kernels, as two pools of spinning threads would fight.
        super().__init__(ForwardExecutor(threads, torch_threads=1 if kernels.name == "numba" else threads))
        self._backbone, self._budget = backbone, token_budget(kernels.device.type)
        self._local = threading.local()

    def group(self, inputs: list[EncoderRow]) -> Iterator[list[int]]:
        """Fill each micro-batch with sequences, shortest first. There is no padding to count."""
        users = defaultdict[Hashable, list[int]](list)
        for index, row in enumerate(inputs):
            users[_sequence_key(row)].append(index)
        indices: list[int] = []
        tokens = 0
        for shared in sorted(users.values(), key=lambda each: len(inputs[each[0]])):
            if indices and tokens + len(inputs[shared[0]]) > self._budget:
                yield indices
                indices, tokens = [], 0
            indices += shared
            tokens += len(inputs[shared[0]])
        if indices:
            yield indices

    @torch.inference_mode()
    def forward(self, inputs: list[EncoderRow]) -> list[FloatArray]:
        keys, kernels = list(map(_sequence_key, inputs)), self._kernels()
        distinct = dict(sorted(zip(keys, inputs, strict=True), key=lambda pair: id(pair[1].lora)))
        batch = EncoderBatch(kernels, list(distinct.values()))
        hidden = kernels.to_torch(self._backbone.hidden_states(batch)).float()

        lengths = np.array(list(map(len, batch.rows)))
        starts, places = lengths.cumsum() - lengths, {key: place for place, key in enumerate(distinct)}
        outputs: dict[int, FloatArray] = {}
        for head in {row.head for row in inputs}:
            indices = [index for index, row in enumerate(inputs) if row.head is head]
            own = [places[keys[index]] for index in indices]
            outputs.update(
                zip(indices, head(Sequences(hidden, starts[own], lengths[own], batch)), strict=True)
            )
        kernels.rest()  # the cores are needed to send the replies
        return [outputs[index] for index in range(len(inputs))]

    def _kernels(self) -> EncoderKernels:
        """Return the kernels for this thread. A thread pool takes one caller at a time."""
        if not hasattr(self._local, "kernels"):
            shared = self._backbone.kernels
            self._local.kernels = shared.single_threaded() if is_side_by_side() else shared
        kernels: EncoderKernels = self._local.kernels
        return kernels


def _sequence_key(row: EncoderRow) -> Hashable:
    return id(row.lora), tuple(row.ids), tuple(row.type_ids or ())
