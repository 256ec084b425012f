"""Gathers what a batch's images add to the model's inputs."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from app.engine.request import EngineRequest
from app.kernels.interface import Span
from app.models.interface import ImageBatch


def with_rope_offset(request: EngineRequest, span: Span) -> Span:
    """Give a span of text after an image its `rope_offset`, so that it needs no `ImageBatch`."""
    if not request.images or request.images.rope_positions is None:
        return span
    positions = np.arange(span.start, span.start + span.length)
    offsets = _extend(request.images.rope_positions, positions) - positions
    return replace(span, rope_offset=int(offsets[0, 0]))


def image_batch(requests: list[EngineRequest], spans: list[Span]) -> ImageBatch | None:
    """Return the images of each request's span, or None if the model can treat all tokens as text."""
    if not any(request.images for request in requests):
        return None
    positions = np.concatenate([np.arange(span.start, span.start + span.length) for span in spans])
    rope_positions, last_keys = np.tile(positions, (3, 1)), positions.copy()
    rows, features, end_row = list[int](), [], 0
    for request, span in zip(requests, spans, strict=True):
        own_rows = slice(end_row, end_row := end_row + span.length)
        if not (images := request.images):
            continue
        if images.rope_positions is not None:
            rope_positions[:, own_rows] = _extend(images.rope_positions, positions[own_rows])
        for tile, image in zip(images.tiles, request.sequence.images, strict=True):
            if image.end > span.start and image.start < span.start + span.length:
                tokens = slice(*tile.positions.searchsorted([span.start, span.start + span.length]))
                tile_rows = tile.positions[tokens] - span.start + own_rows.start
                rows += tile_rows.tolist()
                features.append(image.features[tokens])
                if image.is_bidirectional:
                    last_keys[tile_rows] = image.end - 1
    offsets = np.repeat([span.rope_offset for span in spans], [span.length for span in spans])
    batch = ImageBatch(
        rows,
        torch.cat(features) if rows else None,
        torch.from_numpy(rope_positions) if (rope_positions != positions + offsets).any() else None,
        torch.from_numpy(last_keys) if (last_keys != positions).any() else None,
    )
    return batch if rows or batch.rope_positions is not None else None


def _extend(of_prompt: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the rotary positions of some tokens. Those of the output count on from the prompt's last."""
    in_prompt = np.minimum(positions, of_prompt.shape[1] - 1)
    return np.asarray(of_prompt[:, in_prompt] + (positions - in_prompt))
