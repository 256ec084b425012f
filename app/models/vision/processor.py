"""Resizes an image for the vision tower, and spells out its tokens, with transformers' processors."""

import inspect
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
import transformers
from PIL.Image import Image
from torch import Tensor

from app.errors import InvalidRequest, LoadError
from app.models.vision_families import VISION_FAMILIES

Tile = dict[str, Tensor]  # the inputs of one run of the tower


class ImageLayout(NamedTuple):
    """The tokens that stand for one image in a prompt."""

    text: str  # replaces the chat template's placeholder
    num_tokens: int  # those of its tokens that get the tower's output, in equal shares from each tile
    num_tiles: int
    grid: tuple[int, int] | None  # the rows and columns of those tokens, for multi-axis RoPE


class ImageProcessor:
    """A model's processor for images. It is built on first use, as importing it takes time and memory."""

    def __init__(self, config: Any, settings: dict[str, Any], vocabulary: tokenizers.Tokenizer) -> None:
        """`settings` are those of `processor_config.json`, with the image processor's under its name."""
        self._config, self._settings, self._vocabulary = config, settings, vocabulary
        self._family = VISION_FAMILIES[config.model_type]
        self.image_token_id: int = config.image_token_id

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image."""
        return str(self._processor.image_token)

    @property
    def image_token(self) -> str:
        return str(self._vocabulary.id_to_token(self.image_token_id))

    def __call__(self, image: Image) -> tuple[ImageLayout, list[Tile]]:
        processor = self._processor
        options = processor._merge_kwargs()["images_kwargs"] | {"return_tensors": "pt"}
        try:
            outputs, [text] = processor._process_images([image], **options)
        except ValueError as error:  # such as an extreme aspect ratio
            raise InvalidRequest(f"This model cannot take an image: {error}", "messages") from None
        tiles = self._split({name: each for name, each in outputs.items() if isinstance(each, Tensor)})
        grid = None
        if self._family.has_mrope:
            rows, columns = (
                outputs["image_grid_thw"][0, 1:] // processor.image_processor.merge_size
            ).tolist()
            grid = rows, columns
        return ImageLayout(text, text.count(self.image_token), len(tiles), grid), tiles

    def _split(self, inputs: Tile) -> list[Tile]:
        if (dim := self._family.tile_dim) is None:
            return [inputs]
        pixels = {"pixel_values": inputs["pixel_values"]}
        if (mask := inputs.get("pixel_attention_mask")) is not None and not mask.all():
            pixels["pixel_attention_mask"] = mask
        count = inputs["pixel_values"].shape[dim]
        return [{name: each.narrow(dim, index, 1) for name, each in pixels.items()} for index in range(count)]

    @cached_property
    def _processor(self) -> Any:
        """Build the processor without its parts for audio and video, which need torchvision."""
        family, settings = self._family, self._settings
        ids = {
            f"{name}_token": getattr(self._config, f"{name}_token_id", None)
            for name in ("image", "boi", "eoi")
        }
        try:
            named = {
                name: self._vocabulary.id_to_token(token) for name, token in ids.items() if token is not None
            }
            # It only spells out tokens, so its tokenizer needs their names and no vocabulary.
            empty = tokenizers.Tokenizer(tokenizers.models.BPE())
            tokenizer = transformers.TokenizersBackend(tokenizer_object=empty, extra_special_tokens=named)
            image_processor = getattr(transformers, family.image_processor).from_dict(
                settings["image_processor"]
            )
            theirs = getattr(transformers, family.processor)
            lenient: Any = type(
                theirs.__name__, (theirs,), {"check_argument_for_proper_class": lambda *_: None}
            )
            parts = dict.fromkeys(theirs.get_attributes()) | {
                "tokenizer": tokenizer,
                "image_processor": image_processor,
            }
            accepted = inspect.signature(theirs).parameters
            return lenient(**{key: value for key, value in settings.items() if key in accepted} | parts)
        except Exception as error:  # any setting may hold any value
            raise LoadError(f"Cannot load this model's image processor: {error!r}") from error
