"""Copies KV blocks and recurrent states between the model's tensors and byte arrays on the host."""

import sys

import torch
from torch import Tensor

from app.engine.kv_cache.block_files import Payload
from app.models.interface import Decoder


class _Copier:
    """A copier of one row of each of some tensors, which all have one type."""

    def __init__(self, tensors: list[Tensor], backend: str) -> None:
        shapes, dtype = [tuple(tensor.shape[1:]) for tensor in tensors], tensors[0].dtype
        self._tensors = [tensor.view(len(tensor), -1) for tensor in tensors]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        self._buffer = self._tensors[0].new_empty(sum(self._widths))  # allocated now, before a GPU fills up
        self.nbytes = self._buffer.nbytes
        self.layout = f"{backend} {dtype} {sys.byteorder} {shapes}"

    def _read(self, rows: list[int]) -> Payload:
        torch.cat([tensor[row] for tensor, row in zip(self._tensors, rows, strict=True)], out=self._buffer)
        return self._buffer.to("cpu", copy=True).view(torch.uint8).numpy()

    def _write(self, rows: list[int], payload: Payload) -> None:
        values = self._buffer.copy_(torch.from_numpy(payload).view(self._buffer.dtype))
        for tensor, row, part in zip(self._tensors, rows, values.split(self._widths), strict=True):
            tensor[row] = part


class BlockCopier(_Copier):
    """A copier of a KV block of all layers. In sliding-window layers, it is `window_block`."""

    def __init__(self, decoder: Decoder) -> None:
        kernels, specs = decoder.kernels, decoder.attention_specs
        layers = decoder.kv_block_views()
        super().__init__(
            [view for views in layers for view in views], f"{kernels.name} {kernels.device.type}"
        )
        self._is_windowed = [
            bool(spec.sliding_window) for spec, views in zip(specs, layers, strict=True) for _ in views
        ]

        # Kernels never write their padding, so it would carry whatever the process had there into files.
        if self.nbytes > kernels.block_size * sum(
            spec.kv_bytes_per_token(kernels.kv_dtype) for spec in specs
        ):
            for tensor in self._tensors:
                tensor.zero_()

    def copy_out(self, block: int, window_block: int) -> Payload:
        return self._read([window_block if is_windowed else block for is_windowed in self._is_windowed])

    def copy_in(self, block: int, window_block: int, payload: Payload) -> None:
        self._write([window_block if is_windowed else block for is_windowed in self._is_windowed], payload)


class StateCopier(_Copier):
    """A copier of the recurrent state in one slot."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder.states, f"state of {decoder.kernels.name} {decoder.kernels.device.type}")

    def copy_out(self, slot: int) -> Payload:
        return self._read([slot] * len(self._tensors))

    def copy_in(self, slot: int, payload: Payload) -> None:
        self._write([slot] * len(self._tensors), payload)
