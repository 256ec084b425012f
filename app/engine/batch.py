"""A batch in flight: the model's inputs, which rows of the logits are whose, and the sampled tokens."""

from dataclasses import dataclass

from torch import Tensor

from app.engine.device_sampler import SamplingInput, sample_on_device
from app.engine.images.batch import image_batch, with_rope_offset
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.model_runner import LogitsFuture, ModelRunner
from app.engine.request import EngineRequest
from app.engine.sampler import TokenMask
from app.engine.scheduler import Schedule
from app.engine.speculation.drafter import Computed, Drafts
from app.kernels.interface import Span
from app.models.interface import Logits, ModelInput


@dataclass(eq=False)
class ScheduledSequence:
    """One request's part of a batch."""

    request: EngineRequest
    epoch: int  # the sequence's epoch at scheduling; a cancel, preemption or retry starts a new one
    start: int  # the position of its first token
    first_row: int  # of the batch's tokens
    num_tokens: int  # not counting draft tokens
    draft_tokens: list[int]
    prompt_rows: range  # the rows of the logits that give prompt logprobs
    sample_rows: range  # the rows after its last token and after each draft token; none in mid-prefill
    mask: TokenMask | None = None  # for the first of `sample_rows`

    @property
    def is_valid(self) -> bool:
        """False if its sequence was cancelled, preempted or retried while the batch was in flight."""
        return self.epoch == self.request.sequence.epoch

    @property
    def computed(self) -> Computed:
        return Computed(self.request.sequence, self.start, self.first_row)


class ScheduledBatch:
    """One forward pass, from when it is handed to the model runner until its outputs are processed."""

    logits: LogitsFuture  # set by `run`

    def __init__(
        self, requests: list[EngineRequest], schedule: Schedule, drafts: Drafts, kv_cache: KVCacheManager
    ) -> None:
        """Pack the requests' scheduled tokens and draft tokens into one list, with a span for each."""
        self._sequences: list[ScheduledSequence] = []
        self._sampled: dict[int, int] = {}  # by row of the logits
        self._copied: dict[range, Tensor] = {}  # rows of the logits that came to the host with those tokens
        tokens: list[int] = []
        spans: list[Span] = []
        logits_indices: list[int] = []  # into `tokens`
        for request in requests:
            sequence, draft = request.sequence, drafts.get(request.sequence, [])
            num_tokens, first_row = schedule[sequence], len(tokens)
            num_samples = 1 + len(draft) if num_tokens == sequence.num_pending_tokens else 0
            span = with_rope_offset(request, kv_cache.next_span(sequence, num_tokens, len(draft)))
            spans.append(span)
            tokens += sequence.tokens[span.start : span.start + num_tokens] + draft

            num_logits = span.length if sequence.needs_prompt_logits else num_samples
            rows = range(len(logits_indices), len(logits_indices) + num_logits)
            prompt_rows, sample_rows = rows[: num_logits - num_samples], rows[num_logits - num_samples :]
            logits_indices += range(len(tokens) - num_logits, len(tokens))
            self._sequences.append(
                ScheduledSequence(
                    request,
                    sequence.epoch,
                    span.start,
                    first_row,
                    num_tokens,
                    draft,
                    prompt_rows,
                    sample_rows,
                )
            )
        self._inputs = ModelInput(tokens, spans, logits_indices, image_batch(requests, spans))

    def run(self, runner: ModelRunner) -> None:
        """Run the forward pass. A local model has finished when this returns, and a pipeline has begun."""
        self.logits = runner.execute_model(self._inputs)

    def valid_sequences(self) -> list[ScheduledSequence]:
        return [scheduled for scheduled in self._sequences if scheduled.is_valid]

    def sample_if_on_gpu(self) -> None:
        """Sample all rows at once if the logits are on a GPU. Raises the forward pass's error, if it had one.

        Logits on the host are left to `next_token`, so that rows after a rejected draft token cost nothing.
        """
        if not isinstance(logits := self.logits.result(), Tensor):
            return
        inputs = {}
        for scheduled in self.valid_sequences():
            request, tokens = scheduled.request, scheduled.request.sequence.tokens
            rows = scheduled.sample_rows
            if rows and request.needs_logits:  # sampling waits for this copy too
                self._copied[rows] = logits[rows.start : rows.stop].to("cpu", non_blocking=True)
            for index, row in enumerate(rows):
                # What a grammar allows after a draft token is not known until that token is accepted.
                history = tokens + scheduled.draft_tokens[:index] if index else tokens
                mask = None if index else scheduled.mask
                inputs[row] = SamplingInput(request.sampler, history, request.vocab_size, mask)
        self._sampled = sample_on_device(logits, inputs)

    def can_defer(self, scheduled: ScheduledSequence) -> bool:
        """Return whether a sequence can join the next batch before its listener has seen its new token.

        That needs a token from a GPU, and no draft tokens, whose masks depend on the listener. The token that
        ends a prefill should not wait, and the last that `max_length` allows has no next batch.
        """
        rows, is_last = scheduled.sample_rows, scheduled.request.sequence.num_remaining_tokens <= 1
        return scheduled.num_tokens == len(rows) == 1 and rows[0] in self._sampled and not is_last

    def next_token(self, scheduled: ScheduledSequence, row: int) -> int:
        """Return the token for one of `sample_rows`. Those of the earlier rows must have been accepted."""
        request, is_first = scheduled.request, row == scheduled.sample_rows[0]
        mask = scheduled.mask if is_first else request.listener.next_mask()
        if row in self._sampled and (is_first or mask is None):
            return self._sampled[row]
        logits = self.host_logits(request, range(row, row + 1))[0]
        return request.sampler.sample(logits, request.sequence.tokens, mask)

    def host_logits(self, request: EngineRequest, rows: range) -> Logits:
        """Return some rows of the logits, cut to the request's vocabulary and copied from a GPU if needed."""
        whole = self._copied[rows] if rows in self._copied else self.logits.result()[rows.start : rows.stop]
        logits = whole[:, : request.vocab_size]
        return logits.cpu().float().numpy() if isinstance(logits, Tensor) else logits
