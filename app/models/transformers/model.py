"""The second decoder. It drives a transformers model, whose heavy layers it has moved onto our kernels.

The model sees a step as a batch of one, with each token at its own position. Attention is the only layer
that should look across tokens, and there we keep the sequences apart. A check at load holds it to that.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig

from app.devices import upload
from app.errors import LoadError
from app.kernels.interface import Kernels, KvCache, Rows, Span
from app.models.interface import Decoder, Modules
from app.models.transformers.attention import survey_attention
from app.models.transformers.layers import PAGED, Step, move_onto_kernels
from app.models.transformers.loading import Inexact, exact_positions, load_model
from app.models.transformers.parameters import TorchParameters


class DrivenDecoder(Decoder):
    def __init__(self, config: PreTrainedConfig, folder: Path, kernels: Kernels) -> None:
        self.kernels = kernels
        self._step = Step(kernels)
        self.caches: list[KvCache] = []
        try:
            self._adopt(config, folder)
        except LoadError:
            raise
        except Exception as error:  # any architecture may turn up here, and fail in its own way
            reason = error if isinstance(error, Inexact) else f"its code fails on our kernels with {error!r}"
            raise LoadError(f"Cannot serve the architecture '{config.model_type}': {reason}.") from error

    def allocate(self, positions: int, blocks: int) -> None:
        self.caches = [self.kernels.kv_cache(attention, blocks) for attention in self._attentions]

    @torch.inference_mode()
    def compute(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Rows:
        positions = [span.start + row for span in spans for row in range(span.length)]
        with self._step.over(spans, wanted, self.caches), self._parameters.replaced_for(self._step.batch):
            output = self._model(
                input_ids=self._indices(tokens)[None],
                position_ids=self._indices(positions)[None],
                logits_to_keep=self._indices(wanted),
                use_cache=False,
                step=self._step,
            )
        return self.kernels.from_torch(output.logits[0])

    def _adopt(self, config: PreTrainedConfig, folder: Path) -> None:
        self._model = model = load_model(config, folder, self.kernels.dtype)
        self.positions = exact_positions(config)
        embedding, head, projections = move_onto_kernels(model, self._step)
        self.vocab_size = head.outputs
        left_to_torch = sum(parameter.numel() for parameter in model.parameters())
        self.weights = left_to_torch + sum(each.weights for each in [head, *projections])

        self._attentions = survey_attention(model, self._step, self.positions)
        self.kv_values_per_token = sum(attention.kv_values_per_token for attention in self._attentions)
        model.set_attn_implementation("eager")
        self._parameters = parameters = TorchParameters(model, self._step)
        tied = embedding.matrix is head.matrix
        self.modules = Modules(embedding, head, tied, projections, parameters.by_name, parameters.fixed)
        self._check_against_eager_attention()

    def _check_against_eager_attention(self) -> None:
        """A text that is cut in two and packed behind another must give the logits that it gives alone."""
        text = np.random.default_rng(0).integers(self.vocab_size, size=12).tolist()
        with torch.inference_mode(), self._step.over([Span(0, 12, [0])]):
            alone = (
                self._model(self._indices(text)[None], use_cache=False).logits[0, 7:].float().cpu().numpy()
            )

        self._model.set_attn_implementation(PAGED)
        self.allocate(positions=12, blocks=2)
        self.forward(text[:7], [Span(0, 7, [0])], [])
        packed = self.forward(text[:3] + text[7:], [Span(0, 3, [1]), Span(7, 5, [0])], list(range(3, 8)))

        error = np.linalg.norm(packed - alone) / np.linalg.norm(alone)
        if not error < torch.finfo(self.kernels.dtype).eps ** 0.5:  # half of the digits must agree
            raise Inexact(f"in a packed batch its logits are {error:.2%} off those of its own attention")

    def _indices(self, values: Sequence[int]) -> torch.Tensor:
        return upload(values, torch.long, self.kernels.device)
