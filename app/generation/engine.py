"""The loop that drives a model: schedule, forward, sample, emit."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from app.errors import ModelFault, ReplicaLost, RoundhouseError
from app.generation.block_bytes import BlockBytes
from app.generation.block_files import BlockFiles
from app.generation.decoder import Logits
from app.generation.disk_cache import DiskCache
from app.generation.runner import Runner
from app.generation.sampling import Mask, Row, Sampler
from app.generation.scheduler import Scheduler, Sequence
from app.generation.speculation import Drafts, Speculator
from app.kernels.interface import Lora, Span

logger = logging.getLogger(__name__)
STUCK_AFTER_S = 120.0  # in one step


class Listener(Protocol):
    """Hears how a job goes. It is called on the engine's thread, so it must be quick."""

    def start(self, cached_tokens: int) -> None: ...

    def read_prompt(self, position: int, logits: Logits) -> None:
        """Take the logits after each token from `position` on, if the sequence is `scoring`."""

    def allowed(self) -> Mask | None:
        """The tokens that may come next; None for any."""

    def accept(self, token: int, logits: Row) -> bool:
        """Take the next token, and say whether another is wanted."""

    def fail(self, error: RoundhouseError) -> None: ...


@dataclass(eq=False)
class Job:
    sequence: Sequence
    lora: Lora | None
    sampler: Sampler
    listener: Listener
    vocab_size: int | None = None  # of its model, which an adapter may have resized
    started: bool = False


@dataclass(frozen=True)
class _Share:
    """One job's part in a step."""

    job: Job
    count: int  # of its sequence's tokens
    draft: list[int]
    blocks: list[int]
    rows: slice  # of the logits: after its last token and after each drafted one; none in mid-prompt

    @property
    def stands(self) -> bool:
        """A sequence that is cancelled or preempted while its step is in flight gives up these blocks."""
        return self.job.sequence.blocks is self.blocks


@dataclass(frozen=True)
class _Step:
    shares: list[_Share]
    logits: Future[Logits]


class Engine:
    """Any thread may submit and cancel jobs. All else happens on the engine's own, so nothing is locked."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        disk: tuple[BlockFiles, BlockBytes] | None = None,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator
        self._jobs: dict[Sequence, Job] = {}
        self._steps: deque[_Step] = deque()  # in flight, oldest first
        self._busy_since: float | None = None  # with the oldest
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._wake = partial(self._inbox.put, lambda: None)
        self._disk = DiskCache(*disk, scheduler, self._wake) if disk else None
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self.check_health()
        self._inbox.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        if self._thread.is_alive():  # an unread message would keep the engine, and its weights, in memory
            self._inbox.put(lambda: self._remove(job))

    def close(self) -> None:
        """Fail the jobs that are left, and wait for the disk cache's last writes."""
        self._inbox.put(None)
        self._thread.join()

    def check_health(self) -> None:
        if not self._thread.is_alive():
            raise ReplicaLost("The engine has stopped.")
        if (since := self._busy_since) is not None and time.monotonic() - since > STUCK_AFTER_S:
            raise ReplicaLost(f"The engine has been stuck in one step for {STUCK_AFTER_S:g} s.")

    def stats(self) -> dict[str, int]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_blocks_used": pool.size - pool.free,
            "kv_blocks_total": pool.size,
            "preemptions": scheduler.preemptions,
            "drafted_tokens": self._speculator.drafted if self._speculator else 0,
            "accepted_tokens": self._speculator.accepted if self._speculator else 0,
        } | (self._disk.stats() if self._disk else {})

    def _loop(self) -> None:
        try:
            idle = True
            while self._read_inbox(idle):
                while len(self._steps) < self._runner.depth and (counts := self._schedule()):
                    self._begin(counts)
                idle = not (self._steps and self._steps[0].logits.done())
                if not idle:
                    self._end(self._steps.popleft())
                    self._busy_since = time.monotonic() if self._steps else None
        finally:
            while not self._inbox.empty():
                if change := self._inbox.get():
                    change()
            while self._jobs:
                _, job = self._jobs.popitem()
                job.listener.fail(ReplicaLost("The engine has stopped."))
            self._steps.clear()
            self._runner.close()
            if self._disk:
                self._disk.close()

    def _read_inbox(self, idle: bool) -> bool:
        """Apply what has arrived; if there was nothing to compute, wait for something. False means close."""
        while idle or not self._inbox.empty():
            change = self._inbox.get()
            if change is None:
                return False
            change()
            idle = False
        return True

    def _schedule(self) -> dict[Sequence, int]:
        counts = self._scheduler.schedule()
        while self._disk and self._disk.restore():
            counts = self._scheduler.schedule()
        return counts

    def _begin(self, counts: dict[Sequence, int]) -> None:
        self._busy_since = self._busy_since or time.monotonic()
        # Rows of one adapter lie together, so that its weights are read once.
        jobs = sorted((self._jobs[sequence] for sequence in counts), key=lambda job: job.sequence.fingerprint)
        for job in jobs:
            if not job.started:
                job.started = True
                job.listener.start(job.sequence.computed)
        try:
            step = self._forward(jobs, counts, self._speculator.draft(counts) if self._speculator else {})
        except Exception as error:
            for job in jobs:
                self._fail(job, error)
            self._busy_since = self._busy_since if self._steps else None
        else:
            self._steps.append(step)
            step.logits.add_done_callback(lambda _: self._wake())

    def _forward(self, jobs: list[Job], counts: dict[Sequence, int], drafts: Drafts) -> _Step:
        tokens: list[int] = []
        wanted: list[int] = []
        spans, shares = [], []
        for job in jobs:
            sequence, count, draft = job.sequence, counts[job.sequence], drafts.get(job.sequence, [])
            start, first_row = sequence.computed + sequence.in_flight, len(wanted)
            sequence.in_flight += count
            tokens += sequence.tokens[start : start + count] + draft
            spans.append(Span(start, count + len(draft), sequence.blocks, job.lora))
            if sequence.scoring:
                wanted += range(len(tokens) - len(draft) - count, len(tokens))
            elif not sequence.pending:
                wanted += range(len(tokens) - len(draft) - 1, len(tokens))
            shares.append(_Share(job, count, draft, sequence.blocks, slice(first_row, len(wanted))))
        return _Step(shares, self._runner.start(tokens, spans, wanted))

    def _end(self, step: _Step) -> None:
        for share in (share for share in step.shares if share.stands):
            job, sequence, position = share.job, share.job.sequence, share.job.sequence.computed
            try:
                logits = step.logits.result()[share.rows, : job.vocab_size]
                sequence.in_flight -= share.count
                self._scheduler.advance(sequence, share.count)
                if sequence.scoring:
                    of_prompt, logits = np.split(logits, [sequence.scored - 1 - position])
                    job.listener.read_prompt(position, of_prompt)
                self._emit(job, logits, share.draft)
            except Exception as error:
                self._fail(job, error)
        if self._disk:
            self._disk.save()

    def _emit(self, job: Job, logits: Logits, draft: list[int]) -> None:
        sequence, accepted, goes_on = job.sequence, 0, True
        for row, guess in zip(logits, [*draft, None], strict=False):
            token = job.sampler.choose(row, sequence.tokens, job.listener.allowed())
            sequence.tokens.append(token)
            goes_on = job.listener.accept(token, row)
            if token != guess or not goes_on:
                break
            accepted += 1
        if self._speculator and draft:
            self._scheduler.advance(sequence, accepted)  # the KV of a right guess is already in place
            self._speculator.record(sequence, len(draft), accepted)
        if not goes_on:
            self._remove(job)

    def _add(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self._scheduler.add(job.sequence)
        if self._disk:
            self._disk.add(job.sequence)

    def _remove(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            if self._disk:
                self._disk.remove(job.sequence)
            self._scheduler.remove(job.sequence)
            if self._speculator:
                self._speculator.forget(job.sequence)

    def _fail(self, job: Job, error: Exception) -> None:
        self._remove(job)
        if not isinstance(error, RoundhouseError):
            logger.error("A generation failed", exc_info=error)
            error = ModelFault(f"Generation failed: {error!r}")
        job.listener.fail(error)
