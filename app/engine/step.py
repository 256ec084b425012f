"""A step in flight: whose rows are in it, and where its logits and tokens are to be had."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from app.engine.device_sampler import Draw, draw_tokens
from app.engine.model_runner import Pending, Runner
from app.engine.request import Job
from app.engine.sampler import Mask
from app.engine.scheduler import Sequence
from app.engine.speculation import Drafts
from app.kernels.interface import Span
from app.models.interface import Logits


@dataclass(eq=False)
class Share:
    """One job's part in a step."""

    job: Job
    count: int  # of its sequence's tokens
    draft: list[int]
    blocks: list[int]
    scored: range  # the rows of the logits that are for its prompt
    choices: range  # those after its last token and after each drafted one; none in mid-prompt
    allowed: Mask | None = None  # as its next token

    @property
    def stands(self) -> bool:
        """A sequence that is cancelled or preempted while its step is in flight gives up these blocks."""
        return self.job.sequence.blocks is self.blocks

    def draws(self) -> dict[int, Draw]:
        """By row. What a grammar allows after a guess is not known until the guess is accepted."""
        job, tokens = self.job, self.job.sequence.tokens
        draws = {row: Draw(job.sampler, tokens, job.vocab_size, self.allowed) for row in self.choices[:1]}
        for guesses, row in enumerate(self.choices[1:], start=1):
            draws[row] = Draw(job.sampler, tokens + self.draft[:guesses], job.vocab_size)
        return draws


@dataclass
class Step:
    shares: list[Share]
    logits: Pending
    _drawn: dict[int, int] = field(default_factory=dict)  # by row

    @classmethod
    def start(cls, runner: Runner, counts: dict[Job, int], drafts: Drafts) -> Self:
        tokens: list[int] = []
        wanted: list[int] = []
        spans, shares = [], []
        for job, count in counts.items():
            sequence, draft = job.sequence, drafts.get(job.sequence, [])
            start, first_row = sequence.computed + sequence.in_flight, len(wanted)
            sequence.in_flight += count
            tokens += sequence.tokens[start : start + count] + draft
            spans.append(Span(start, count + len(draft), sequence.blocks, job.lora))
            choices = 0 if sequence.pending else 1 + len(draft)
            wanted += range(len(tokens) - (count + len(draft) if sequence.scoring else choices), len(tokens))
            rows, cut = range(first_row, len(wanted)), len(wanted) - first_row - choices
            shares.append(Share(job, count, draft, sequence.blocks, rows[:cut], rows[cut:]))
        return cls(shares, runner.start(tokens, spans, wanted))

    @property
    def standing(self) -> list[Share]:
        return [share for share in self.shares if share.stands]

    @property
    def counts(self) -> dict[Sequence, int]:
        return {share.job.sequence: share.count for share in self.standing}

    def draw(self) -> None:
        """Logits that are still on a device become tokens there, for all shares at once."""
        if isinstance(logits := self.logits.result(), Tensor):
            draws = {row: draw for share in self.standing for row, draw in share.draws().items()}
            self._drawn = draw_tokens(logits, draws)

    def token(self, share: Share, row: int) -> int:
        job, is_first = share.job, row == share.choices[0]
        allowed = share.allowed if is_first else job.listener.allowed()
        if row in self._drawn and (is_first or allowed is None):
            return self._drawn[row]
        return job.sampler.choose(self.fetch(job, range(row, row + 1))[0], job.sequence.tokens, allowed)

    def fetch(self, job: Job, rows: range) -> Logits:
        logits = self.logits.result()[rows.start : rows.stop, : job.vocab_size]
        return logits.cpu().float().numpy() if isinstance(logits, Tensor) else logits
