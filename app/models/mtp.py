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

# DeepSeek-V3 saves it as a further layer. These give Qwen's tensors, and then V4's, the same names.
_NAMES = {
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
    r"layers\.0": "",
    r"0\.norm": "shared_head.norm.",
    "0": "",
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
    merge_streams: Sublayer | None  # with hyper-connections, its hidden states are the unmerged streams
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
        load_merge: Callable[[ModuleLoader], Sublayer | None],
    ) -> Self:
        """Load the layer from the model's own folder, or from another folder or file. It takes no LoRA."""
        tensors = load.tensors
        if source != tensors.source:
            tensors = tensors.beside(source)
        prefix = f"model.layers.{index}."
        tensors.rename([(rf"^(model\.)?mtp\.{old}\.", prefix + new) for old, new in _NAMES.items()])
        if f"{prefix}e_proj.weight" in tensors:
            halves = [f"{prefix}e_proj.weight", f"{prefix}h_proj.weight"]
            tensors.join_inputs(f"{prefix}eh_proj.weight", halves, load.hidden_size, load.hidden_size)
        elif tensors is not load.tensors:  # llama.cpp's file of this layer has it where the model's would be
            tensors.rename([(r"^model\.(?=hc_head\.)", prefix)])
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
            load_merge(load),
            load.norm("shared_head.norm"),
            load.inventory.num_parameters - before,
        )

    def __call__(
        self, embeddings: Activations, hidden_states: Activations, batch: ForwardBatch
    ) -> Activations:
        """Return the hidden states that predict the token after each embedded one."""
        width = len(self.enorm.weight.saved)  # of one stream
        both = batch.kernels.concat(
            batch.rms_norm(embeddings, self.enorm).reshape(-1, width),
            batch.rms_norm(hidden_states, self.hnorm).reshape(-1, width),
        )
        y = batch.run(self.sublayers, batch.linear(both, self.eh_proj).reshape(hidden_states.shape))
        return y if self.merge_streams else batch.rms_norm(y, self.norm)

    def for_lm_head(self, hidden_states: Activations, batch: ForwardBatch) -> Activations:
        if self.merge_streams:
            return batch.rms_norm(self.merge_streams(hidden_states, batch), self.norm)
        return hidden_states
