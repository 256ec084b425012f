"""Reads the files in which sentence-transformers describes a model, without importing that library.

Anything that is not known here raises `NotNativeError`, and so is left to the library itself.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F

from app.encoders.models.files import module_folders
from app.encoders.models.prompts import EmbeddingPrompt, PromptsByName
from app.encoders.native.heads import POOLING_MODES, Layer, Linear, Norm
from app.errors import LoadError
from app.lora.tensors import read_tensors

_TRANSFORMER_KEYS = {
    *("max_seq_length", "do_lower_case", "query_length", "document_length", "processing_kwargs"),
    *("transformer_task", "modality_config", "module_output_name", "unpad_inputs"),
}
_UNSET: tuple[Any, ...] = (None, False, {}, "sentence_embedding")
_OUTPUT_NAMES = ("last_hidden_state", "logits")
_POOLING_KEYS = {"word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt"}
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_LAYER_KEYS = {
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "LayerNorm": {"dimension"},
    "Normalize": set(),
}


class NotNativeError(LoadError):
    """The model needs something that our kernels or heads lack."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The model does not run on our kernels: {reason}.")
        self.reason = reason

    def __reduce__(self) -> tuple[type[LoadError], tuple[str]]:
        return LoadError, (self.message,)  # the ingress must not import torch to read it


class SavedModule(NamedTuple):
    """One module after the transformer."""

    name: str  # of its class
    folder: Path
    config: dict[str, Any]

    def check_keys(self, known: Collection[str]) -> None:
        if unknown := [key for key, value in self.config.items() if key not in known and value not in _UNSET]:
            raise NotNativeError(f"its {self.name} module sets `{unknown[0]}`")


@dataclass(frozen=True)
class SavedModules:
    """A folder's modules and settings. A plain transformers checkpoint has none."""

    folder: Path  # of the transformer
    model_type: str | None = None  # the library's class that saved it
    modules: tuple[SavedModule, ...] = ()
    transformer: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "modules.json").is_file():
            return cls(folder)
        types = [module["type"] for module in json.loads((folder / "modules.json").read_bytes())]
        if foreign := [name for name in types if not name.startswith("sentence_transformers.")]:
            raise NotNativeError(f"it has the module {foreign[0]}")
        first, *rest = (
            SavedModule(name.rpartition(".")[2], own, read_json(own / "config.json"))
            for name, own in zip(types, module_folders(folder), strict=True)
        )
        if first.name not in ("Transformer", "MLMTransformer"):
            raise NotNativeError(f"it starts with a {first.name} module")
        files = sorted(
            first.folder.glob("sentence_*_config.json"), key=lambda path: "_bert_" not in path.name
        )
        transformer = read_json(files[0]) if files else {}
        first._replace(config=transformer).check_keys(_TRANSFORMER_KEYS)
        for modality in (transformer.get("modality_config") or {}).values():
            if modality["method"] != "forward" or modality["method_output_name"] not in _OUTPUT_NAMES:
                raise NotNativeError(f"it reads the transformer's {modality['method_output_name']}")
        if (transformer.get("processing_kwargs") or {}).keys() - {"chat_template"}:
            raise NotNativeError("it has `processing_kwargs`")
        model = read_json(folder / "config_sentence_transformers.json")
        return cls(
            first.folder, model.get("model_type") or "SentenceTransformer", tuple(rest), transformer, model
        )

    @property
    def message_format(self) -> str | None:
        """How texts are given to the chat template, or None if they do not pass through one."""
        message = (self.transformer.get("modality_config") or {}).get("message")
        return message.get("format", "flat") if message else None

    @property
    def prompts(self) -> PromptsByName:
        texts = dict.fromkeys(["query", "document"]) | (self.model.get("prompts") or {})
        lengths = {name: self.transformer.get(f"{name}_length") for name in ("query", "document")}
        named: PromptsByName = {
            name: EmbeddingPrompt(text or "", lengths.get(name)) for name, text in texts.items()
        }
        return named | {None: EmbeddingPrompt(texts.get(self.model.get("default_prompt_name") or "") or "")}

    def find(self, name: str) -> SavedModule | None:
        return next((module for module in self.modules if module.name == name), None)

    def pooling(self) -> tuple[tuple[str, ...], bool]:
        """Return the Pooling module's modes, and whether it includes the prompt."""
        if not self.modules or (module := self.modules[0]).name != "Pooling" or self.message_format:
            raise NotNativeError("it does not pool the tokens of plain texts")
        module.check_keys({*_POOLING_KEYS, *_OLD_POOLING_KEYS})
        old = [mode for key, mode in _OLD_POOLING_KEYS.items() if module.config.get(key)]
        modes = module.config.get("pooling_mode") or old or "mean"
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if not set(modes) <= set(POOLING_MODES):
            raise NotNativeError(f"it has the pooling {modes}")
        return modes, module.config.get("include_prompt", True)

    def layers(self, device: torch.device, with_last_normalize: bool = False) -> tuple[Layer, ...]:
        """Return what follows the pooling. Embeddings are normalised later, and only if a request asks."""
        modules = list(self.modules[1:])
        if modules and modules[-1].name == "Normalize" and not with_last_normalize:
            modules.pop()
        layers = [_load_layer(module, device) for module in modules]
        if dim := self.model.get("truncate_dim"):
            layers.append(lambda x: x[:, :dim])
        return tuple(layers)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, which is empty if there is no such file."""
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def torch_activation(name: str) -> Layer:
    """Return the activation that a config names by the full name of its class in `torch.nn`."""
    activation = getattr(torch.nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if (
        activation is not torch.nn.Identity
        and getattr(activation, "__module__", "") != torch.nn.Tanh.__module__
    ):
        raise NotNativeError(f"it has the activation {name}")
    assert activation
    module: torch.nn.Module = activation()
    if module.state_dict():
        raise NotNativeError(f"its activation {name} has weights")
    return module.eval()


def _load_layer(module: SavedModule, device: torch.device) -> Layer:
    if module.name not in _LAYER_KEYS:
        raise NotNativeError(f"it has a {module.name} module")
    module.check_keys(_LAYER_KEYS[module.name])
    if module.name == "Normalize":
        return F.normalize
    files = [module.folder / name for name in ("model.safetensors", "pytorch_model.bin")]
    saved = read_tensors(next(filter(Path.is_file, files), files[0]))
    weights = {name: tensor.to(device, torch.float32) for name, tensor in saved.items()}
    if module.name == "LayerNorm":
        return Norm(weights["norm.weight"], weights["norm.bias"], eps=1e-5)
    activation = torch_activation(module.config.get("activation_function", "torch.nn.Tanh"))
    return Linear(
        weights["linear.weight"],
        weights["linear.bias"] if module.config.get("bias", True) else None,
        activation,
    )
