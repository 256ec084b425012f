"""A KV block, which is spread over the tensors of all layers, as one run of bytes on the host."""

import sys

import torch

from app.engine.kv_cache.block_files import Payload
from app.models.interface import Decoder


class BlockBytes:
    def __init__(self, decoder: Decoder) -> None:
        kernels = decoder.kernels
        views = [view for cache in decoder.caches for view in kernels.by_block(cache)]
        shapes = [tuple(view.shape[1:]) for view in views]
        self._tables = [view.view(len(view), -1) for view in views]  # [blocks, values]
        self._widths = [table.shape[1] for table in self._tables]
        self.size = sum(self._widths) * kernels.dtype.itemsize
        # Made now, as a card may have no memory to spare later.
        self._block = self._tables[0].new_empty(sum(self._widths))
        self.layout = f"{kernels.name} {kernels.device.type} {kernels.dtype} {sys.byteorder} {shapes}"

        # Kernels never write their padding, so it would carry whatever the process had there into files.
        if sum(self._widths) > decoder.kv_values_per_token * kernels.block_size:
            for table in self._tables:
                table.zero_()

    def copy_out(self, block: int) -> Payload:
        torch.cat([table[block] for table in self._tables], out=self._block)
        return self._block.to("cpu", copy=True).view(torch.uint8).numpy()

    def copy_in(self, block: int, payload: Payload) -> None:
        values = self._block.copy_(torch.from_numpy(payload).view(self._block.dtype))
        for table, part in zip(self._tables, values.split(self._widths), strict=True):
            table[block] = part
