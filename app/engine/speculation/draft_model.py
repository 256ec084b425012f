"""Drafting with a smaller model."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from app.engine.sequence import Sequence
from app.engine.speculation.drafter import Drafter, Drafts
from app.kernels.interface import NO_STATE, Span
from app.models.interface import Decoder, ModelInput

_MAX_PREFILL_RATIO = 8  # prompt tokens that a draft model may read for each token still to be generated
# A draft model with recurrent layers drafts for so many sequences at a time. Each has two slots: one for
# the state after its real tokens, and one to draft in.
_MAX_RECURRENT = 4
NUM_DRAFT_STATES = 2 * _MAX_RECURRENT


class ModelDrafter(Drafter):
    """A drafter that runs a smaller model with the same vocabulary, greedily and without adapters.

    Its own KV cache is addressed by the sequence's block table, and is filled only when drafts are wanted.
    """

    def __init__(self, decoder: Decoder, cost: float, vocab_size: int, prefill_budget: int) -> None:
        self.cost = cost
        self._decoder = decoder
        self._vocab_size = vocab_size  # of the target model, which may pad its embeddings differently
        self._prefill_budget = prefill_budget
        self._computed = WeakKeyDictionary[Sequence, tuple[int, int]]()  # the epoch, and the tokens with KV
        self._slots = WeakKeyDictionary[Sequence, int]()  # the first of its two

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        drafts: Drafts = {sequence: [] for sequence in counts}
        inputs, budget = {}, self._prefill_budget
        for sequence in counts:
            epoch, start = self._computed.get(sequence, (None, 0))
            start = start if epoch == sequence.epoch else 0  # preemption gave it other blocks
            if len(sequence.tokens) - start > _MAX_PREFILL_RATIO * sequence.num_remaining_tokens:
                continue
            if self._decoder.state_bytes and not self._reserve_slots(sequence):
                continue
            if tokens := sequence.tokens[start : start + budget]:
                inputs[sequence] = start, tokens
                self._computed[sequence] = sequence.epoch, start + len(tokens)
                budget -= len(tokens)
        while inputs:
            predicted, next_inputs = self._predict(inputs), {}
            for (sequence, (start, tokens)), token in zip(inputs.items(), predicted, strict=True):
                if (end := start + len(tokens)) >= len(sequence.tokens):  # otherwise it is still in prefill
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < counts[sequence]:
                        next_inputs[sequence] = end, [token]
            inputs = next_inputs
        return drafts

    def _reserve_slots(self, sequence: Sequence) -> bool:
        for other in [other for other in self._slots if not other.is_running]:
            del self._slots[other]
        free = set(range(0, NUM_DRAFT_STATES, 2)).difference(self._slots.values())
        if sequence not in self._slots and free:
            self._slots[sequence] = min(free)
        return sequence in self._slots

    def _state_slots(self, sequence: Sequence, start: int, length: int) -> list[int]:
        if (slot := self._slots.get(sequence)) is None:
            return []
        positions = range(start, start + length + 1)
        return [slot + (position > len(sequence.tokens)) if position else NO_STATE for position in positions]

    def _predict(self, inputs: Mapping[Sequence, tuple[int, list[int]]]) -> list[int]:
        """Run each sequence's (start position, tokens), and return each one's most likely next token."""
        tokens: list[int] = []
        spans, logits_indices = [], []
        for sequence, (start, new_tokens) in inputs.items():
            tokens += [min(token, self._decoder.vocab_size - 1) for token in new_tokens]
            state_slots = self._state_slots(sequence, start, len(new_tokens))
            spans.append(Span(start, len(new_tokens), sequence.block_table, state_slots=state_slots))
            logits_indices.append(len(tokens) - 1)
        logits = self._decoder.kernels.to_torch(
            self._decoder.forward_on_device(ModelInput(tokens, spans, logits_indices))
        )
        return logits[:, : self._vocab_size].argmax(1).tolist()
