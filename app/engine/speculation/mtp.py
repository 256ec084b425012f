"""Drafting with the model's own multi-token-prediction (MTP) layer."""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from app.engine.sequence import Sequence
from app.engine.speculation.drafter import Computed, Drafter, Drafts
from app.kernels.interface import Activations, LoRAHandle, Span
from app.models.layers.batch import ForwardBatch
from app.models.mtp import MtpLayer
from app.models.native import NativeDecoder

MIN_PROBABILITY = 0.4  # a draft ends at the first token that the MTP layer is less sure of


class _Prediction(NamedTuple):
    """The MTP layer's output after a sequence's latest token, from which the LM head predicts the next."""

    hidden_state: Activations  # one row
    position: int  # of that latest token, which the model itself has not yet read


class MtpDrafter(Drafter):
    """A drafter that runs the MTP layer after every batch, on the model's hidden states.

    Those come from each row's adapter, so drafts follow the adapter too. The layer's KV shares the model's
    block tables. A slot there depends on the next token, so the last one of a reused prefix may be stale,
    which can only make a draft worse.
    """

    def __init__(self, decoder: NativeDecoder, layer: MtpLayer) -> None:
        self.cost = (layer.num_parameters + decoder.modules.lm_head.num_parameters) / decoder.num_parameters
        self._decoder, self._layer, self._kernels = decoder, layer, decoder.kernels
        self._predictions = WeakKeyDictionary[Sequence, _Prediction]()

    def observe(self, batch: list[Computed]) -> None:
        inputs, rows = {}, list[int]()
        for sequence, start, first_row in batch:
            tokens = sequence.tokens[start + 1 : sequence.num_computed_tokens + 1]
            inputs[sequence] = start, tokens
            rows += range(first_row, first_row + len(tokens))
        if inputs:
            hidden_states = self._kernels.gather_rows(self._layer.target_hidden_states, rows)
            self._predictions.update(self._run(inputs, hidden_states))

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        drafts: Drafts = {sequence: [] for sequence in counts}
        predictions = {s: each for s, each in self._predictions.items() if s in counts}
        predictions = {s: each for s, each in predictions.items() if each.position == len(s.tokens) - 1}
        while predictions:
            rows = torch.cat([self._kernels.to_torch(each.hidden_state) for each in predictions.values()])
            hidden_states, inputs, kept = self._kernels.from_torch(rows), {}, []
            likeliest = self._likeliest(hidden_states, [sequence.lora for sequence in predictions])
            for row, (sequence, (_, position)) in enumerate(predictions.items()):
                if (token := likeliest[row]) is not None:
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < counts[sequence]:
                        inputs[sequence] = position, [token]
                        kept.append(row)
            predictions = self._run(inputs, self._kernels.gather_rows(hidden_states, kept)) if inputs else {}
        return drafts

    def _run(
        self, inputs: Mapping[Sequence, tuple[int, list[int]]], hidden_states: Activations
    ) -> dict[Sequence, _Prediction]:
        """Run the layer on each sequence's (first hidden state's position, following tokens)."""
        spans = [
            Span(start, len(tokens), sequence.block_table, sequence.lora, sequence.window_table)
            for sequence, (start, tokens) in inputs.items()
        ]
        batch = ForwardBatch(self._kernels, spans, [])
        embeddings = self._decoder.embed([token for _, tokens in inputs.values() for token in tokens], batch)
        outputs, predictions, end = self._layer(embeddings, hidden_states, batch), {}, 0
        for sequence, span in zip(inputs, spans, strict=True):
            end += span.length
            last = self._kernels.gather_rows(outputs, [end - 1])
            predictions[sequence] = _Prediction(last, span.start + span.length)
        return predictions

    def _likeliest(self, hidden_states: Activations, loras: list[LoRAHandle | None]) -> list[int | None]:
        """Return each row's most likely token, or None if it is unsure. Added tokens are never drafted."""
        batch = ForwardBatch(self._kernels, [Span(0, 1, [0], lora) for lora in loras], range(len(loras)))
        logits = self._decoder.logits(self._layer.for_lm_head(hidden_states, batch), batch)
        logits = self._kernels.to_torch(logits)[:, : self._decoder.vocab_size]
        probabilities, tokens = logits.float().softmax(dim=1).max(dim=1)
        pairs = zip(probabilities.tolist(), tokens.tolist(), strict=True)
        return [token if probability >= MIN_PROBABILITY else None for probability, token in pairs]
