"""The loop that drives a decoder: schedule, forward, sample, emit."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from app.errors import ModelFault, ModelUnavailable, RoundhouseError
from app.generation.decoder import Decoder
from app.generation.sampling import Sampler
from app.generation.scheduler import Scheduler, Sequence
from app.kernels.interface import Lora, Span

logger = logging.getLogger(__name__)


class Listener(Protocol):
    """Hears how a job goes. It is called on the engine's thread, so it must be quick."""

    def start(self, cached_tokens: int) -> None: ...

    def accept(self, token: int) -> bool:
        """Take the next token, and say whether another is wanted."""

    def fail(self, error: RoundhouseError) -> None: ...


@dataclass(eq=False)
class Job:
    sequence: Sequence
    lora: Lora | None
    sampler: Sampler
    listener: Listener
    started: bool = False


class Engine:
    """Any thread may submit and cancel jobs. All else happens on the engine's own, so nothing is locked."""

    def __init__(self, decoder: Decoder, scheduler: Scheduler) -> None:
        self._decoder = decoder
        self._scheduler = scheduler
        self._jobs: dict[Sequence, Job] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self.check_health()
        self._inbox.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        self._inbox.put(lambda: self._remove(job))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def check_health(self) -> None:
        if not self._thread.is_alive():
            raise ModelUnavailable("The engine has stopped.")

    def stats(self) -> dict[str, int]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_blocks_used": pool.size - pool.free,
            "kv_blocks_total": pool.size,
            "preemptions": scheduler.preemptions,
        }

    def _loop(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        finally:
            for job in self._jobs.values():
                job.listener.fail(ModelUnavailable("The engine has stopped."))

    def _read_inbox(self) -> bool:
        """Apply what has arrived, waiting while there is nothing to compute. False means close."""
        while not self._jobs or not self._inbox.empty():
            change = self._inbox.get()
            if change is None:
                return False
            change()
        return True

    def _step(self) -> None:
        counts = self._scheduler.schedule()
        # Rows of one adapter lie together, so that its weights are read once.
        jobs = sorted((self._jobs[sequence] for sequence in counts), key=lambda job: job.sequence.fingerprint)
        tokens: list[int] = []
        spans, wanted = [], {}
        for job in jobs:
            sequence, count = job.sequence, counts[job.sequence]
            if not job.started:
                job.started = True
                job.listener.start(sequence.computed)
            tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            spans.append(Span(sequence.computed, count, sequence.blocks, job.lora))
            if count == sequence.pending:
                wanted[job] = len(tokens) - 1

        try:
            logits = self._decoder.forward(tokens, spans, list(wanted.values()))
        except Exception as error:
            for job in jobs:
                self._fail(job, error)
            return

        for sequence, count in counts.items():
            self._scheduler.advance(sequence, count)
        for job, row in zip(wanted, logits, strict=True):
            try:
                token = job.sampler.choose(row, job.sequence.tokens)
                job.sequence.tokens.append(token)
                if not job.listener.accept(token):
                    self._remove(job)
            except Exception as error:
                self._fail(job, error)

    def _add(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self._scheduler.add(job.sequence)

    def _remove(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            self._scheduler.remove(job.sequence)

    def _fail(self, job: Job, error: Exception) -> None:
        self._remove(job)
        if not isinstance(error, RoundhouseError):
            logger.error("A generation failed", exc_info=error)
            error = ModelFault(f"Generation failed: {error!r}")
        job.listener.fail(error)
