"""The loop that drives a model: schedule, forward, sample, emit."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from app.engine.kv_cache.disk import Disk, DiskCache
from app.engine.model_runner import Runner
from app.engine.request import Job
from app.engine.scheduler import Scheduler, Sequence
from app.engine.speculation import Speculator
from app.engine.step import Share, Step
from app.errors import ModelFault, OutOfMemory, ReplicaLost, RoundhouseError

logger = logging.getLogger(__name__)
STUCK_AFTER_S = 120.0  # in one step


class Engine:
    """Any thread may submit and cancel jobs. All else happens on the engine's own, so nothing is locked."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        disk: Disk | None = None,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator
        self._jobs: dict[Sequence, Job] = {}
        self._steps: deque[Step] = deque()  # in flight, oldest first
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
            drafts = self._speculator.draft(counts) if self._speculator else {}
            step = Step.start(self._runner, {job: counts[job.sequence] for job in jobs}, drafts)
        except Exception as error:
            self._give_up(counts, error)
            self._busy_since = self._busy_since if self._steps else None
        else:
            self._steps.append(step)
            step.logits.add_done_callback(lambda _: self._wake())

    def _end(self, step: Step) -> None:
        for share in step.standing:
            if share.choices:
                with self._at_risk_of(share.job):
                    share.allowed = share.job.listener.allowed()  # while a GPU is still at the step
        try:
            step.draw()
        except Exception as error:
            self._give_up(step.counts, error)
            return
        for share in step.standing:
            with self._at_risk_of(share.job):
                self._emit(step, share)
        self._scheduler.grow_steps()
        if self._disk:
            self._disk.save()

    def _emit(self, step: Step, share: Share) -> None:
        job, sequence, position = share.job, share.job.sequence, share.job.sequence.computed
        sequence.in_flight -= share.count
        self._scheduler.advance(sequence, share.count)
        if sequence.scoring:
            job.listener.read_prompt(position, step.fetch(job, share.scored))

        accepted, goes_on = 0, True
        logits = step.fetch(job, share.choices) if job.reads_logits else [None] * len(share.choices)
        for row, scores, guess in zip(share.choices, logits, [*share.draft, None], strict=False):
            sequence.tokens.append(token := step.token(share, row))
            goes_on = job.listener.accept(token, scores)
            if token != guess or not goes_on:
                break
            accepted += 1
        if self._speculator and share.draft:
            self._scheduler.advance(sequence, accepted)  # the KV of a right guess is already in place
            self._speculator.record(sequence, len(share.draft), accepted)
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

    def _give_up(self, step: dict[Sequence, int], error: Exception) -> None:
        """A step that ran out of memory is tried again in smaller ones."""
        if not step:  # its sequences were cancelled or taken back while it was in flight
            return
        if isinstance(error, torch.OutOfMemoryError | OutOfMemory) and self._scheduler.shrink_steps(step):
            logger.warning("Out of memory: steps are cut to %s rows for a while.", self._scheduler.row_limit)
            return
        for sequence in step:
            self._fail(self._jobs[sequence], error)

    @contextmanager
    def _at_risk_of(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, torch.AcceleratorError):
            raise error  # every later call would fail too, so the engine stops and its replica is replaced
        self._remove(job)
        if not isinstance(error, RoundhouseError):
            logger.error("A generation failed", exc_info=error)
            error = ModelFault(f"Generation failed: {error!r}")
        job.listener.fail(error)
