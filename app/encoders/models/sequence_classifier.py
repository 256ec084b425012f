"""A sequence classifier, which gives each row of a padded batch the logits that it gets alone."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from app.encoders.micro_batches import pad
from app.encoders.models.checkpoint import check_no_missing_weights
from app.encoders.models.encoder import Encoder
from app.encoders.models.files import module_folders
from app.encoders.models.sentence_encoder import TEST_TEXTS
from app.errors import LoadError
from app.sources.model_config import check_not_adapter


class SequenceClassifier(Encoder):
    """An encoder with a classification head. It is the base of the router's and the reranker's."""

    def __init__(self, transformer: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(transformer, tokenizer)
        # A decoder's head reads the last token that is not the config's `pad_token_id`, whatever the
        # attention mask says. If the config names no token, the head alone sees -1 as the padding.
        self.head_pad_id: int | None = None
        if hasattr(transformer, "score"):
            config = transformer.config.get_text_config()
            if config.pad_token_id not in range(config.vocab_size):
                config.pad_token_id = -1
                transformer.base_model.register_forward_pre_hook(_hide_padding, with_kwargs=True)
            self.head_pad_id, config.use_cache = config.pad_token_id, False

    def logits(self, ids: Tensor, mask: Tensor, **others: Tensor) -> Tensor:
        """Return [rows, labels] for right-padded ids. `others` are more inputs of the same shape."""
        if self.head_pad_id is not None:
            ids = ids.masked_fill(mask == 0, self.head_pad_id)
        return self.run_rows(self._run, {"input_ids": ids, "attention_mask": mask} | others)

    @torch.inference_mode()
    def check_padding(self) -> None:
        """Run rows one by one from now on if the model reads its padding, as XLNet and FNet do."""
        inputs = list(map(self.to_tensor, pad(self.tokenizer(TEST_TEXTS)["input_ids"], self.pad_id)))
        self.is_unbatched = True
        if not self.transformer.config.is_encoder_decoder:  # whose head needs as many EOS tokens in each row
            alone, self.is_unbatched = self.logits(*inputs).float().cpu(), False
            tolerance = 1e-3 if self.transformer.dtype == torch.float32 else 5e-2
            self.is_unbatched = not np.allclose(
                self.logits(*inputs).float().cpu(), alone, tolerance, tolerance
            )

    def _run(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.transformer(**inputs).logits
        return logits


class LogitEncoder(SequenceClassifier):
    """A sequence-classification checkpoint, which returns a logit for each label."""

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        check_not_adapter(folder, "router")
        config = AutoConfig.from_pretrained(module_folders(folder)[0], trust_remote_code=trust_remote_code)
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
            raise LoadError(
                f"The model in {folder} has no classification head. Give the router `examples` to fit one, "
                "or as its `source` a sequence-classification checkpoint or a folder from `train-router`."
            )
        model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            use_kernels=False,
            output_loading_info=True,
        )
        check_no_missing_weights(folder, loading_info["missing_keys"])
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        encoder = cls(model.to(device), tokenizer).eval()
        encoder.check_padding()
        return encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.logits(ids, mask)


def _hide_padding(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args:
        return (args[0].clamp(min=0), *args[1:]), kwargs
    return args, kwargs | {"input_ids": kwargs["input_ids"].clamp(min=0)}
