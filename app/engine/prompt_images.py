"""The images of a tokenized prompt, as the engine's requests carry them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.lora.loading import TowerAdapter
from app.models.vision.processor import Tile


class PromptTile(NamedTuple):
    """One tile of an image in a prompt: what the tower encodes in one run."""

    key: bytes  # a hash of all that decides its features
    positions: NDArray[np.int64]  # of its tokens, ascending
    load: Callable[[], Tile]


class PromptImages(NamedTuple):
    """The images of a tokenized prompt."""

    tiles: list[PromptTile]
    rope_positions: NDArray[np.int64] | None  # [3, prompt tokens], for multi-axis RoPE
    is_bidirectional: bool  # whether the tokens of a tile all attend to each other
    adapter: TowerAdapter | None
