"""Multi-token prediction (MTP): one more layer, trained with the model, that predicts the token after next.

It reads the model's final hidden state at a position, and the embedding of the token that came next.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from app.errors import LoadError
from app.kernels.interface import Activations, PackedWeight
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.block import Sublayer
from app.models.layers.loader import ModuleLoader

# DeepSeek saves it as a further layer. These give Qwen's tensors the same names.
_QWEN_NAMES = {
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
    r"layers\.0": "",
}


def mtp_modules(config: Any) -> list[str]:
    """Return the modules in which a checkpoint may have MTP layers."""
    count = getattr(config, "num_nextn_predict_layers", None) or 0
    return [
        "mtp",
        "model.mtp",
        *(f"model.layers.{config.num_hidden_layers + index}" for index in range(count)),
    ]


@dataclass
class MtpLayer:
    """A checkpoint's first MTP layer. To draft further, it is applied again to its own output."""

    enorm: RMSNorm
    hnorm: RMSNorm
    eh_proj: PackedWeight
    sublayers: list[Sublayer]
    norm: RMSNorm
    num_parameters: int
    target_hidden_states: Activations = None  # those of every row of the model's latest step

    @classmethod
    def load(
        cls,
        load: ModuleLoader,
        source: Path,
        index: int,
        load_layer: Callable[[ModuleLoader, int], list[Sublayer]],
    ) -> Self:
        """Load the layer from the model's own folder, or from another folder or file. It takes no LoRA."""
        tensors = load.tensors
        if source != tensors.source:
            tensors = tensors.beside(source)
        prefix = f"model.layers.{index}."
        tensors.rename([(rf"^(model\.)?mtp\.{old}\.", prefix + new) for old, new in _QWEN_NAMES.items()])
        if f"{prefix}eh_proj.weight" not in tensors:
            raise LoadError(f"`speculation.mtp` is set, but {source} has no multi-token-prediction layer.")
        load.skip(prefix + "embed_tokens", prefix + "shared_head.head")  # copies of the model's own
        load, before = (
            replace(load, tensors=tensors, prefix=prefix, takes_lora=False),
            load.inventory.num_parameters,
        )
        return cls(
            load.norm("enorm"),
            load.norm("hnorm"),
            load.linear(2 * load.hidden_size, {"eh_proj": load.hidden_size}),
            load_layer(load, index),
            load.norm("shared_head.norm"),
            load.inventory.num_parameters - before,
        )

    def __call__(
        self, embeddings: Activations, hidden_states: Activations, batch: ForwardBatch
    ) -> Activations:
        """Return the hidden states from which the LM head predicts the token after each embedded one."""
        both = batch.kernels.concat(
            batch.rms_norm(embeddings, self.enorm), batch.rms_norm(hidden_states, self.hnorm)
        )
        return batch.rms_norm(batch.run(self.sublayers, batch.linear(both, self.eh_proj)), self.norm)
