"""Loads a PEFT adapter of an encoder: its LoRA with the generator's loader, and the weights of its head."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from app.encoders.native.model import NativeModel
from app.errors import LoadError
from app.lora.config import PeftAdapterConfig, read_fields
from app.lora.layouts import PEFT_PREFIX, with_peft_prefix
from app.lora.loading import pack_adapter
from app.lora.tensors import AdapterTensors, read_tensors, split_by_tower
from app.models.interface import Adaptable, NamedModules
from app.models.lora_weights import LoRAWeights
from app.sources.adapter_files import CONFIG, weights_file

_TASK_TYPES = ("SEQ_CLS", "FEATURE_EXTRACTION", "CAUSAL_LM", None)


@dataclass(frozen=True)
class EncoderLoRA:
    """A loaded PEFT adapter."""

    weights: LoRAWeights
    head_weights: dict[str, Tensor]  # those of the head that differ from the base's
    has_classifier: bool  # whether they include its last layer
    has_prefix: bool  # whether the backbone was inside a model with a head
    vocab_size: int
    base_model_name: str | None
    warnings: tuple[str, ...]


def load_lora(model: NativeModel, folder: Path) -> EncoderLoRA:
    """Load an adapter into memory. Another thread may be running the model."""
    backbone, path, file = model.backbone, folder / CONFIG, weights_file(folder)
    fields, saved = read_fields(path), with_peft_prefix(read_tensors(file))
    if (task_type := fields.pop("task_type", None)) not in _TASK_TYPES:
        raise LoadError(
            f"{path} has `task_type: {task_type}`, and an encoder serves {' and '.join(_TASK_TYPES[:2])}."
        )
    has_prefix = any(key.startswith(PEFT_PREFIX + backbone.prefix) for key in saved)
    prefix = backbone.prefix if has_prefix else ""
    modules, originals = _as_the_adapter_names_them(backbone.modules, backbone.prefix, prefix)
    tensors = AdapterTensors(file, split_by_tower(file, saved, modules)[0])
    config = PeftAdapterConfig(path, fields, modules, tensors.lora_modules)

    head_weights: dict[str, Tensor] = {}
    for name in dict.fromkeys(layer.name for layer in (*backbone.classifier, *backbone.language_head[:-1])):
        module = prefix + name if name.startswith("pooler.") else name  # BERT's pooler is inside the backbone
        head_weights |= _read_head_layer(model, name, module, config, tensors)
    has_classifier = f"{backbone.classifier[-1].name}.weight" in head_weights
    if task_type == "SEQ_CLS" and not has_classifier and model.config.role != "reranker":
        raise LoadError(
            f"{file} lacks the weights of `{backbone.classifier[-1].name}`. Put it in `modules_to_save`."
        )

    packed = pack_adapter(config, tensors, Adaptable(backbone.kernels, modules))
    parameters = {originals[name]: value for name, value in packed.lora.parameters.items()}
    weights = replace(packed.lora, parameters=parameters)
    return EncoderLoRA(
        weights,
        head_weights,
        has_classifier,
        has_prefix,
        packed.vocab_size,
        config.base_model_name,
        config.warnings,
    )


def _as_the_adapter_names_them(
    modules: NamedModules, old: str, new: str
) -> tuple[NamedModules, dict[str, str]]:
    """Return the modules under another prefix, and each parameter's original name by its new one."""

    def rename(name: str) -> str:
        return new + name.removeprefix(old)

    renamed = replace(
        modules,
        embedding=replace(modules.embedding, name=rename(modules.embedding.name)),
        projections=[replace(each, name=rename(each.name)) for each in modules.projections],
        parameters={rename(name): value for name, value in modules.parameters.items()},
        shared_parameters=frozenset(map(rename, modules.shared_parameters)),
        # A checkpoint may lack BERT's pooler, which is then made up at random, and may be trained in vain.
        unused=frozenset([f"{new}pooler"]),
    )
    return renamed, {rename(name): name for name in modules.parameters}


def _read_head_layer(
    model: NativeModel, name: str, module: str, config: PeftAdapterConfig, tensors: AdapterTensors
) -> dict[str, Tensor]:
    """Return the weights that an adapter gives one layer of a head. Any LoRA on it is merged."""

    def take(key: str) -> Tensor:
        tensor = tensors.take(f"{module}.{key}", *tensors.shape(f"{module}.{key}"))
        return tensor.to(model.backbone.kernels.device, copy=True).float()

    own = {kind: take(kind) for kind in ("weight", "bias") if f"{module}.{kind}" in tensors}
    weight, bias = (
        own.get(kind, model.base.head_weights.get(f"{name}.{kind}")) for kind in ("weight", "bias")
    )
    if f"{module}.lora_A.weight" in tensors and weight is not None:
        if config.residual_init:
            raise LoadError(
                f"{config.path} has `{config.residual_init}` on {module}, which is a part of the head."
            )
        own["weight"] = merged = weight + config.scaling(module) * take("lora_B.weight") @ take(
            "lora_A.weight"
        )
        if config.dora:
            own["weight"] = merged * (take("lora_magnitude_vector") / merged.norm(dim=1))[:, None]
        if config.lora_bias and bias is not None:
            own["bias"] = bias + config.scaling(module) * take("lora_B.bias")
    return {f"{name}.{kind}": value for kind, value in own.items()}
