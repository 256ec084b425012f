"""Runs an encoder's frozen first layers once for each text, instead of once in every epoch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from app.encoders.models.encoder import Encoder

MAX_BYTES = 2**31  # texts beyond this run through all the layers each time


class _FrozenOutputs:
    """The last frozen layer's output for each sequence. A batch that is all known skips those layers."""

    def __init__(self) -> None:
        self._outputs: dict[tuple[int, ...], Tensor] = {}
        self._sequences: list[tuple[int, ...]] = []  # of the batch that is running
        self._known: Tensor | None = None  # its padded outputs
        self._nbytes, self._is_tuple = 0, False

    def start_batch(self, _: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        ids, mask = inputs
        lengths = mask.sum(dim=1).tolist()
        self._sequences = [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths, strict=True)]
        self._known = None
        if all(sequence in self._outputs for sequence in self._sequences):
            known = pad_sequence([self._outputs[each] for each in self._sequences], batch_first=True)
            self._known = torch.nn.functional.pad(known, (0, 0, 0, ids.shape[1] - max(lengths))).to(
                ids.device
            )

    def run_layer(self, forward: Callable[..., Any], is_last: bool, *args: Any, **kwargs: Any) -> Any:
        if self._known is not None:
            return (self._known,) if self._is_tuple else self._known
        output = forward(*args, **kwargs)
        self._is_tuple = isinstance(output, tuple)
        if is_last and self._nbytes < MAX_BYTES:
            for sequence, row in zip(self._sequences, output[0] if self._is_tuple else output, strict=True):
                self._outputs[sequence] = row[: len(sequence)].to("cpu", copy=True)
                self._nbytes += self._outputs[sequence].nbytes
        return output


@contextmanager
def remembering(encoder: Encoder, frozen: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Keep the outputs of the `frozen` layers meanwhile. Each must give the next only its hidden states."""
    outputs = _FrozenOutputs()
    with ExitStack() as stack:
        if frozen:
            stack.enter_context(encoder.register_forward_pre_hook(outputs.start_batch))
        for layer in frozen:
            vars(layer)["forward"] = partial(outputs.run_layer, layer.forward, layer is frozen[-1])
            stack.callback(vars(layer).pop, "forward")
        yield
