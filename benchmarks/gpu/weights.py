"""Random checkpoints and adapters, drawn on the device and saved as transformers and PEFT save theirs."""

import json
import math
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, BertTokenizer, PreTrainedModel

from benchmarks.gpu.setting import Setting

INDEX = "model.safetensors.index.json"
SHARD = 32  # tensors in a file, so that the host never holds a whole model
# Attention that is spread evenly gives much the same whichever keys it reads, which would hide mistakes.
GAINS = {"q_proj": 1.5, "query": 2.0, "dense": 0.5, "lora_B": 0.15}
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "out_proj")
PROJECTIONS = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
CENTRED_NORMS = ("Qwen3_5RMSNorm",)  # their weights are saved with 1 subtracted
CODE_DEVIATION = 4.6  # of evenly drawn codes of 4 bits
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class RandomModel:
    """A checkpoint in a folder, with its adapters in another inside that."""

    folder: Path
    skeleton: PreTrainedModel  # with shapes and no values
    setting: Setting

    @classmethod
    def save(cls, folder: Path, kind: Any, fields: dict[str, Any], setting: Setting) -> Self:
        """`kind` is one of transformers' Auto classes."""
        return cls(folder, _save_model(folder, kind, fields, setting), setting)

    def adapter(self, name: str) -> Path:
        return self.folder / "adapters" / name

    def save_adapter(self, name: str, rank: int, targets: tuple[str, ...] = PROJECTIONS) -> None:
        if any(module.endswith("experts") for module, _ in self.skeleton.named_modules()):
            targets = tuple(set(targets) & set(ATTENTION))  # PEFT cannot mix adapters on experts in a batch
        layers = {
            module: layer for module, layer in self.skeleton.named_modules() if module.endswith(targets)
        }
        shapes = {
            f"base_model.model.{module}.lora_{half}.weight": shape
            for module, layer in layers.items()
            for half, shape in {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}.items()
        }
        found = sorted({module.rpartition(".")[2] for module in layers})
        task = "CAUSAL_LM" if self.skeleton.can_generate() else "FEATURE_EXTRACTION"
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=found, task_type=task)
        config.save_pretrained(str(self.adapter(name)))
        _save_tensors(self.adapter(name) / "adapter_model.safetensors", shapes, self.setting)


class Decoder(RandomModel):
    def replace_with_awq(self) -> None:
        """Replace a dense model's projections with other random ones, in AWQ's 4-bit format."""
        config, index = self.skeleton.config, self.folder / INDEX
        group_size, files = math.gcd(128, config.hidden_size, config.intermediate_size), dict[str, str]()
        for old in sorted(self.folder.glob("model-*.safetensors")):
            tensors = {}
            for name, tensor in load_file(old).items():
                module, _, kind = name.rpartition(".")
                is_quantised = kind == "weight" and module.endswith(PROJECTIONS)
                tensors |= (
                    _awq(module, tensor.shape, group_size, self.setting) if is_quantised else {name: tensor}
                )
            save_file(tensors, new := old.with_name(f"awq-{old.name}"), {"format": "pt"})
            old.unlink()
            files |= dict.fromkeys(tensors, new.name)
        index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
        config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": group_size}
        config.save_pretrained(self.folder)

    def prompt(self, length: int) -> list[int]:
        """No two are alike, so none finds its KV in the prefix cache."""
        return self.setting.draw.choices(range(self.skeleton.config.vocab_size), k=length)


class Encoder(RandomModel):
    @classmethod
    def save(cls, folder: Path, kind: Any, fields: dict[str, Any], setting: Setting) -> Self:
        model = super().save(folder, kind, fields, setting)
        vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *model.words])}
        length = model.skeleton.config.max_position_embeddings
        BertTokenizer(vocab=vocabulary, model_max_length=length).save_pretrained(folder)
        return model

    @cached_property
    def words(self) -> list[str]:
        """One token each."""
        return [f"w{index}" for index in range(self.skeleton.config.vocab_size - len(SPECIAL_TOKENS))]

    def text(self, tokens: int) -> str:
        """Of so many tokens, with the two that the tokenizer adds."""
        return " ".join(self.setting.draw.choices(self.words, k=tokens - 2))

    def texts(self, count: int, longest: int) -> list[str]:
        return [self.text(self.setting.draw.randint(5, longest)) for _ in range(count)]


def _save_model(folder: Path, kind: Any, fields: dict[str, Any], setting: Setting) -> PreTrainedModel:
    with torch.device("meta"):
        skeleton: PreTrainedModel = kind.from_config(AutoConfig.for_model(**fields))
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)

    saved, tensors = skeleton.state_dict(), [*skeleton.named_parameters(), *skeleton.named_buffers()]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in tensors if name in saved]
    norms = {
        f"{name}.weight" for name, each in skeleton.named_modules() if type(each).__name__ in CENTRED_NORMS
    }
    files: dict[str, str] = {}
    for start in range(0, len(shapes), SHARD):
        file, shard = f"model-{start:05}.safetensors", dict(shapes[start : start + SHARD])
        _save_tensors(folder / file, shard, setting, norms)
        files |= dict.fromkeys(shard, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return skeleton


def _save_tensors(
    path: Path, shapes: dict[str, tuple[int, ...]], setting: Setting, centred: Container[str] = ()
) -> None:
    tensors = {
        name: (_draw(name, shape, setting.device) - int(name in centred)).to(setting.dtype).cpu()
        for name, shape in shapes.items()
    }
    save_file(tensors, path, {"format": "pt"})


def _awq(module: str, shape: torch.Size, group_size: int, setting: Setting) -> dict[str, torch.Tensor]:
    """Draw a layer's tensors, whose weights spread about as those of `_draw` do."""
    (outputs, inputs), device = shape, setting.device

    def words(rows: int) -> torch.Tensor:
        return torch.randint(256, (rows, outputs // 2), dtype=torch.uint8, device=device)

    groups, gain = inputs // group_size, GAINS.get(module.rpartition(".")[2], 1)
    zeros = (words(groups) & 0x11) + 0x77  # 7 or 8, so that the weights have a mean of 0
    scales = (0.75 + torch.rand(groups, outputs, device=device) / 2) * gain / (CODE_DEVIATION * inputs**0.5)
    tensors = {
        "qweight": words(inputs).view(torch.int32),
        "qzeros": zeros.view(torch.int32),
        "scales": scales.half(),
    }
    return {f"{module}.{name}": tensor.cpu() for name, tensor in tensors.items()}


def _draw(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """A matrix is scaled by its inputs, so that rounding errors grow alike at every width."""
    *_, module, kind = name.split(".")
    noise = torch.randn(shape, device=device)
    if len(shape) > 1:
        inputs = math.prod(shape[1:]) if "patch_embed" in name else shape[-1]
        return noise.mul_(GAINS.get(module, 1) / inputs**0.5)
    # Biases of 0, norms of 1 and a recurrent state that decays at once would all hide mistakes.
    return 0.05 * noise + {"weight": 1, "A_log": -3}.get(kind, 0)
