"""Resizes an image for the vision tower, and spells out its tokens, with transformers' processors."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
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
        return str(self._processor.image_token) if self._family.processor else self.image_token

    @property
    def image_token(self) -> str:
        return str(self._vocabulary.id_to_token(self.image_token_id))

    def __call__(self, image: Image) -> tuple[ImageLayout, list[Tile]]:
        try:
            outputs, text = self._process(image) if self._family.processor else self._process_pixtral(image)
        except ValueError as error:  # such as an extreme aspect ratio
            message = f"This model cannot resize an image of {image.width} x {image.height} pixels: {error}"
            raise InvalidRequest(message[:200], "messages") from None
        tiles = self._split({name: each for name, each in outputs.items() if isinstance(each, Tensor)})
        grid = None
        if self._family.has_mrope:
            rows, columns = (outputs["image_grid_thw"][0, 1:] // self._image_processor.merge_size).tolist()
            grid = rows, columns
        return ImageLayout(text, text.count(self.image_token), len(tiles), grid), tiles

    def _process(self, image: Image) -> tuple[Any, str]:
        options = self._processor._merge_kwargs()["images_kwargs"] | {"return_tensors": "pt"}
        outputs, [text] = self._processor._process_images([image], **options)
        return outputs, text

    def _process_pixtral(self, image: Image) -> tuple[Any, str]:
        """Spell out a token for each square of merged patches, and a break or an end after each row."""
        side = self._config.vision_config.patch_size * self._config.spatial_merge_size
        outputs = self._image_processor([image], patch_size=side, return_tensors="pt")
        rows, columns = (outputs["image_sizes"][0] // side).tolist()
        row_break = self._settings.get("image_break_token", "[IMG_BREAK]")
        end = self._settings.get("image_end_token", "[IMG_END]")
        return outputs, row_break.join([self.image_token * columns] * rows) + end

    def _split(self, inputs: Tile) -> list[Tile]:
        if (dim := self._family.tile_dim) is None:
            return [inputs]
        pixels = {"pixel_values": inputs["pixel_values"]}
        if (mask := inputs.get("pixel_attention_mask")) is not None and not mask.all():
            pixels["pixel_attention_mask"] = mask
        count = inputs["pixel_values"].shape[dim]
        return [{name: each.narrow(dim, index, 1) for name, each in pixels.items()} for index in range(count)]

    @cached_property
    def _image_processor(self) -> Any:
        with _loading():
            return getattr(transformers, self._family.image_processor).from_dict(
                self._settings["image_processor"]
            )

    @cached_property
    def _processor(self) -> Any:
        """Build the processor without its parts for audio and video, which need torchvision."""
        parts = {"image_processor": self._image_processor, "tokenizer": self._bare_tokenizer()}
        with _loading():
            theirs = getattr(transformers, str(self._family.processor))
            lenient: Any = type(
                theirs.__name__, (theirs,), {"check_argument_for_proper_class": lambda *_: None}
            )
            accepted = inspect.signature(theirs).parameters
            settings = {key: value for key, value in self._settings.items() if key in accepted}
            return lenient(**settings | dict.fromkeys(theirs.get_attributes()) | parts)

    def _bare_tokenizer(self) -> Any:
        """Return a tokenizer that knows only the names of an image's tokens, which is all that is needed."""
        ids = {
            name: getattr(self._config, f"{name}_id", None)
            for name in ("image_token", "boi_token", "eoi_token")
        }
        named = {
            name: self._vocabulary.id_to_token(token) for name, token in ids.items() if token is not None
        }
        with _loading():
            empty = tokenizers.Tokenizer(tokenizers.models.BPE())
            return transformers.TokenizersBackend(tokenizer_object=empty, extra_special_tokens=named)


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # any setting may hold any value
        raise LoadError(f"Cannot load this model's image processor: {error!r}") from error
