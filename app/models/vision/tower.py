"""A vision tower and its projector: transformers' own modules, with their linear layers on our kernels."""

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModel, activations

from app.kernels.interface import Kernels
from app.models.interface import LoadOptions, NamedModules, Projection
from app.models.lora_weights import LoRAWeights
from app.models.tensors import FOR_VISION, TO_VISION_TOWER, CheckpointTensors
from app.models.vision.layers import (
    TOWER_ATTENTION,
    PatchEmbedding,
    TowerContext,
    TowerGELU,
    TowerLinear,
)
from app.models.vision.processor import Tile
from app.quantization.formats import StoredMatrix, dense


class _ImageFeatures(nn.Module):
    """A multimodal model without its text model. Its modules have the names that adapters know them by."""

    def __init__(self, config: Any, dtype: torch.dtype, attention: str) -> None:
        super().__init__()
        with init_empty_weights():
            self.model: Any = AutoModel.from_config(
                copy.deepcopy(config),
                dtype=dtype,
                attn_implementation=attention,
                trust_remote_code=False,
            )
        for name in [name for name, _ in self.model.named_children() if not FOR_VISION.match(f"{name}.")]:
            delattr(self.model, name)
        if config.model_type == "mistral3":  # it squeezes this output, which would lose an image of one token
            self.model.multi_modal_projector.register_forward_hook(lambda _, inputs, output: output[None])
        self._inputs = inspect.signature(self.model.get_image_features).parameters

    def forward(self, tile: Tile) -> Tensor:
        inputs = {name: each for name, each in tile.items() if name in self._inputs}
        output = self.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([of_images[0] for of_images in levels], dim=1)


class VisionTower:
    """Computes the embeddings of an image's tokens. One thread at a time may use it."""

    def __init__(self, config: Any, folder: Path, kernels: Kernels) -> None:
        self.kernels = kernels
        self._context = TowerContext(kernels)
        # Beside the CPU kernels torch has one thread, so they take over all of its heavy work.
        self._is_compiled = kernels.name == "numba"
        attention = TOWER_ATTENTION if self._is_compiled else "sdpa"
        self._model = _ImageFeatures(config, kernels.activation_dtype, attention).eval()
        tensors = CheckpointTensors(folder, LoadOptions())
        tensors.rename(TO_VISION_TOWER)
        tensors.keep_only(FOR_VISION)
        projections = self._replace_layers(tensors)
        parameters = {
            name: tensors.take(name, *empty.shape).to(kernels.device, kernels.activation_dtype, copy=True)
            for name, empty in self._model.state_dict().items()
        }
        tensors.check_all_used(())
        self._model.load_state_dict(parameters, assign=True)
        self._model.requires_grad_(False).to(kernels.device)
        embedding, lm_head = (Projection(name, None, 0, 0) for name in ("model.embed_tokens", "lm_head"))
        self.modules = NamedModules(embedding, lm_head, False, projections, parameters)

    @torch.inference_mode()
    def encode(self, tile: Tile, lora: LoRAWeights | None, between_layers: Callable[[], None]) -> Tensor:
        """Return `ImageBatch.features` for a tile, on the host. `between_layers` may pause, or raise."""
        device, dtype = self.kernels.device, self.kernels.activation_dtype
        tile = {
            name: each.to(device, dtype if each.is_floating_point() else None) for name, each in tile.items()
        }
        self._context.start(lora, between_layers)
        try:
            features: Tensor = torch.func.functional_call(
                self._model, lora.parameters if lora else {}, (tile,)
            )
            return features.cpu()
        finally:
            self._context.start(None, lambda: None)  # it would keep the adapter in memory
            self.kernels.rest()

    def _replace_layers(self, tensors: CheckpointTensors) -> list[Projection]:
        projections: list[Projection] = []
        for name, module in list(self._model.named_modules()):
            if type(module) is nn.Linear or _is_patch_embedding(module):
                projections.append(projection := self._load(tensors, name, module, len(projections) + 1))
                self._model.set_submodule(
                    name,
                    TowerLinear(self._context, projection)
                    if isinstance(module, nn.Linear)
                    else PatchEmbedding(self._context, projection, module.kernel_size),
                )
            elif type(module) is activations.GELUTanh and self._is_compiled:
                self._model.set_submodule(name, TowerGELU(self._context))
            else:
                module.tower_context = self._context  # for its attention, if it has one
        return projections

    def _load(self, tensors: CheckpointTensors, name: str, module: Any, linear_id: int) -> Projection:
        shape = module.weight.shape
        read = tensors.take_matrix(f"{name}.weight", *shape)
        matrix = StoredMatrix(read if len(shape) == 2 else lambda: dense(read()).flatten(1), None)
        bias = (
            None
            if module.bias is None
            else tensors.take(f"{name}.bias", shape[0]).to(torch.float32, copy=True)
        )
        weight = self.kernels.load_weight([matrix], bias, linear_id)
        # A config that names `q_proj` may or may not have been applied to the tower too.
        return Projection(name, weight, shape[1:].numel(), shape[0], bias, linear_id, is_optional=True)


def _is_patch_embedding(module: Any) -> bool:
    return type(module) in (nn.Conv2d, nn.Conv3d) and module.kernel_size == module.stride
