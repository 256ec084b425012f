"""Prepares a generator for images. Its processor and its tower are not loaded before the first one comes."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.config import GeneratorConfig
from app.engine.images.encoder import ImageEncoder
from app.errors import LoadError
from app.kernels.devices import pick_device
from app.kernels.selection import kernels_for
from app.models.checkpoint import checkpoint_fingerprint, read_config, tower_folder, vision_config
from app.models.registry import native_class

if TYPE_CHECKING:
    from app.models.vision.tower import VisionTower


def seeing_config(folder: Path) -> Any:
    """Return a checkpoint's config if we can run it with its vision tower, and otherwise None."""
    return vision_config(folder) if native_class(read_config(folder)) else None


def image_encoder(config: GeneratorConfig, model_config: Any, folder: Path, threads: int) -> ImageEncoder:
    return ImageEncoder(
        partial(_load_tower, config, model_config, folder, threads, checkpoint_fingerprint(folder))
    )


def _load_tower(
    config: GeneratorConfig, model_config: Any, folder: Path, threads: int, fingerprint: str
) -> "VisionTower":
    """Load the tower on kernels of its own, as the decoder's are in use on another thread."""
    from app.models.vision.tower import VisionTower  # its imports take seconds

    is_compiled = config.runtime == "auto" and pick_device(config).type == "cpu"
    plain = {"quantization": None, "expert_cache_gb": None, "kv_cache_dtype": "auto"}
    plain |= {"runtime": "auto" if is_compiled else "torch"}
    kernels = kernels_for(config.model_copy(update=plain), threads, model_type=model_config.model_type)
    tower = VisionTower(model_config, tower_folder(folder), kernels)
    if checkpoint_fingerprint(folder) != fingerprint:
        raise LoadError(
            f"The files in {folder} have changed since its text model was loaded. Reload the model."
        )
    return tower
