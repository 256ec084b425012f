"""Turns a chat's images into tokens, and finds where in the prompt each tile's features go."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from PIL.Image import Image

from app.config import ImagesConfig
from app.engine.images.cache import SizedCache
from app.engine.prompt_images import PromptImages, PromptTile
from app.errors import ContextLengthExceeded, InvalidRequest
from app.kernels.memory import trim_heap, weight_nbytes
from app.lora.loading import TowerAdapter
from app.messages import ChatPrompt
from app.models.vision.files import decode_image, image_bytes, open_image
from app.models.vision.processor import ImageLayout, ImageProcessor, Tile
from app.models.vision_families import max_bidirectional_tokens
from app.sources.tokenizer_files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG, Files
from app.text.images import ImageTexts
from app.text.saved_tokenizer import SavedTokenizer
from app.text.tokenizer import Tokenizer

MAX_LAYOUTS = 4096
MAX_PIXEL_BYTES = 2**28  # of images that wait for the tower; one that is evicted is decoded again
MAX_DECODING = 2  # images at a time, as a large one takes hundreds of megabytes


class _Image(NamedTuple):
    key: bytes
    data: bytes
    layout: ImageLayout


@dataclass(frozen=True)
class ImageReader:
    """Tokenizes chats with images, for a base model or an adapter. It is called on several threads.

    An image that it has seen is not decoded again, unless the tower needs its pixels.
    """

    model_config: Any
    limits: ImagesConfig
    settings: dict[str, Any]  # of the processor
    processor: ImageProcessor
    adapter: TowerAdapter | None = None
    adapter_digest: str | None = None  # if it changes the tower
    _layouts: SizedCache[ImageLayout] = field(default_factory=lambda: SizedCache(MAX_LAYOUTS))
    _pixels: SizedCache[list[Tile]] = field(default_factory=lambda: SizedCache(MAX_PIXEL_BYTES))
    # glibc keeps freed memory for each thread, so only a few threads ever decode.
    _decoders: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(MAX_DECODING))

    @classmethod
    def load(
        cls, model_config: Any, limits: ImagesConfig, files: Files, vocabulary: tokenizers.Tokenizer
    ) -> Self | None:
        """Return a base model's reader, or None if the model was saved without its image processor."""
        if "image_processor" not in (settings := _processor_settings(files)):
            return None
        return cls(model_config, limits, settings, ImageProcessor(model_config, settings, vocabulary))

    def for_adapter(
        self, files: Files, vocabulary: tokenizers.Tokenizer, adapter: TowerAdapter | None, digest: str
    ) -> Self:
        """Return a reader that shares this one's caches, with any processor that the adapter has."""
        settings = self.settings | _processor_settings(files)
        processor = ImageProcessor(self.model_config, settings, vocabulary)
        digest_if_used = digest if adapter else None
        return replace(
            self, settings=settings, processor=processor, adapter=adapter, adapter_digest=digest_if_used
        )

    def encode(
        self, chat: ChatPrompt, tokenizer: Tokenizer, max_tokens: int, salt: str | None
    ) -> tuple[list[int], PromptImages]:
        """Return a chat's token ids and its images. Only chats with the same `salt` share cached work."""
        shown = chat.shown_images()
        files = {image: image_bytes(image) for image in dict.fromkeys(shown)}
        for data in files.values():
            open_image(data, self.limits.max_pixels)  # so that none is decoded for a chat that is refused
        images, num_tokens = list[_Image](), 0
        for image in shown:
            images.append(self._read(files[image], salt))
            if (num_tokens := num_tokens + images[-1].layout.num_tokens) > max_tokens:
                message = f"The first {len(images)} images take {num_tokens} tokens, more than the context."
                raise ContextLengthExceeded(message, "messages")
        processor = self.processor
        texts = ImageTexts(
            processor.placeholder, processor.image_token, [each.layout.text for each in images]
        )
        token_ids = tokenizer.encode(chat, max_tokens, texts)
        positions = np.flatnonzero(np.array(token_ids) == processor.image_token_id)
        if len(positions) != num_tokens:
            raise InvalidRequest(
                f"This model's tokenizer does not keep {texts.image_token} whole.", "messages"
            )
        by_image = np.split(positions, np.cumsum([each.layout.num_tokens for each in images])[:-1])
        placed = list(zip(images, by_image, strict=True))
        tiles = [tile for image, own in placed for tile in self._tiles(image, own)]
        grids = [(int(own[0]), *image.layout.grid) for image, own in placed if image.layout.grid]
        rope_positions = _rope_positions(len(token_ids), grids) if grids else None
        is_bidirectional = max_bidirectional_tokens(self.model_config) > 0
        return token_ids, PromptImages(tiles, rope_positions, is_bidirectional, self.adapter)

    def _read(self, data: bytes, salt: str | None) -> _Image:
        key = _hash(hashlib.sha256(data).digest(), json.dumps(self.settings, sort_keys=True), salt)
        return _Image(key, data, self._layouts.get(key) or self._process(key, data)[0])

    def _process(self, key: bytes, data: bytes) -> tuple[ImageLayout, list[Tile]]:
        image = open_image(data, self.limits.max_pixels)
        layout, tiles = self._decoders.submit(self._decode, image).result()
        self._layouts.put(key, layout)
        self._pixels.put(key, tiles, weight_nbytes(tiles))
        return layout, tiles

    def _decode(self, image: Image) -> tuple[ImageLayout, list[Tile]]:
        with closing(image):
            processed = self.processor(decode_image(image))
        trim_heap()
        return processed

    def _tiles(self, image: _Image, positions: NDArray[np.int64]) -> list[PromptTile]:
        return [
            PromptTile(_hash(image.key, index, self.adapter_digest), own, partial(self._load, image, index))
            for index, own in enumerate(np.split(positions, image.layout.num_tiles))
        ]

    def _load(self, image: _Image, index: int) -> Tile:
        tiles = self._pixels.get(image.key) or self._process(image.key, image.data)[1]
        if index == len(tiles) - 1:  # the tower takes them in order
            self._pixels.discard(image.key)
        return tiles[index]


def _processor_settings(files: Files) -> dict[str, Any]:
    """Return a processor's settings. Older checkpoints have the image processor's in a file of their own."""
    saved = SavedTokenizer(files)
    separate = saved.read_json(IMAGE_PROCESSOR_CONFIG)
    return ({"image_processor": separate} if separate else {}) | saved.read_json(PROCESSOR_CONFIG)


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


def _rope_positions(length: int, grids: list[tuple[int, int, int]]) -> NDArray[np.int64]:
    """Return each token's time, row and column, given each image's first token, rows and columns.

    An image takes up only as many positions as its longer side has tokens.
    """
    positions = np.tile(np.arange(length), (3, 1))
    for start, rows, columns in grids:
        end = start + rows * columns
        positions[:, start:end] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, end:] -= rows * columns - max(rows, columns)
    return positions
