"""A sequence-classification checkpoint."""

from pathlib import Path
from typing import Self

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from app.encoders.models.checkpoints import module_folders, refuse_missing_weights
from app.encoders.models.encoder import Encoder
from app.errors import LoadError


class LogitEncoder(Encoder):
    """Gives a logit for each label."""

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        config = AutoConfig.from_pretrained(module_folders(folder)[0], trust_remote_code=trust_remote_code)
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
            raise LoadError(
                f"The model in {folder} has no classification head. Give the router `examples` to fit one, "
                "or as its `source` a sequence-classification checkpoint or a folder from `train-router`."
            )
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        refuse_missing_weights(folder, report["missing_keys"])
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return cls(model.to(device), tokenizer).eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.transformer(input_ids=ids, attention_mask=mask).logits
        return logits
