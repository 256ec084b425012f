"""The engine's step: schedule, run, sample, process outputs."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from app.engine.batch import ScheduledBatch, ScheduledSequence
from app.engine.images.encoder import ImageEncoder
from app.engine.kv_cache.disk import DiskCache, DiskStorage
from app.engine.model_runner import ModelRunner
from app.engine.request import EngineRequest
from app.engine.sampler import LogitsRow
from app.engine.scheduler import Schedule, Scheduler
from app.engine.sequence import Sequence
from app.engine.speculation.speculator import Speculator
from app.errors import ModelFault, OutOfMemory, ReplicaLost, RoundhouseError

logger = logging.getLogger(__name__)


class EngineCore:
    """The engine's inner loop. It never waits for work and takes no locks, so only one thread may drive it.

    After a step that did nothing, wait for `wakeup`: it is set when a batch, a read or a tile is done.
    """

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        speculator: Speculator | None,
        disk: DiskStorage | None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self.wakeup = threading.Event()
        self.batches: deque[ScheduledBatch] = deque()  # in flight, oldest first
        self.image_encoder = image_encoder
        self._runner = runner
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._speculator = speculator
        self._disk_cache = DiskCache(disk, self._kv_cache, self.wakeup) if disk else None
        self._requests: dict[Sequence, EngineRequest] = {}
        self._deferred: dict[EngineRequest, tuple[int, LogitsRow | None]] = {}  # tokens for their listeners

    @property
    def is_busy(self) -> bool:
        """Whether a batch is in flight, or a listener has yet to get a token."""
        return bool(self.batches or self._deferred)

    def step(self, start_batches: bool = True) -> bool:
        """Start as many batches as the model runner takes, then finish the oldest. False if it must wait.

        A local model takes one batch and runs it at once. A pipeline keeps one in flight for each stage. On a
        GPU, listeners get most tokens only once the next batch has started, so that the two overlap. Such a
        step returns without waiting for that batch, so that its caller can send their outputs.
        """
        max_in_flight = self._runner.max_in_flight if start_batches else 0
        while len(self.batches) < max_in_flight and (schedule := self._schedule()):
            self._run(schedule)
        if self._deferred:
            for request in list(self._deferred):
                self._deliver_deferred(request)
            return True
        if not self.batches or not self.batches[0].logits.done():
            return False
        batch = self.batches.popleft()
        if self._sample(batch):
            self._process_outputs(batch)
        return True

    def add_request(self, request: EngineRequest) -> None:
        self._requests[request.sequence] = request
        self._scheduler.add(request.sequence)
        if self._disk_cache:
            self._disk_cache.add(request.sequence)

    def remove_request(self, request: EngineRequest) -> None:
        """Forget a request that has finished, failed or been cancelled, and free its blocks."""
        self._deferred.pop(request, None)
        if self._requests.pop(request.sequence, None):
            if self._disk_cache:
                self._disk_cache.remove(request.sequence)
            self._scheduler.remove(request.sequence)

    def stats(self) -> dict[str, int]:
        """Return the engine's counters. Unlike the other methods, this may be called on any thread."""
        return {
            "running": len(self._scheduler.running),
            "waiting": len(self._scheduler.waiting),
            "kv_blocks_used": self._kv_cache.num_used_blocks,
            "kv_blocks_total": self._kv_cache.num_blocks,
            "preemptions": self._scheduler.num_preemptions,
            "drafted_tokens": self._speculator.num_drafted if self._speculator else 0,
            "accepted_tokens": self._speculator.num_accepted if self._speculator else 0,
            **self._kv_cache.group.stats(),
            **self._runner.stats(),
            **(self.image_encoder.stats() if self.image_encoder else {}),
        } | (self._disk_cache.stats() if self._disk_cache else {})

    def rest(self) -> None:
        """Put the model's threads to sleep until the next step."""
        self._runner.rest()

    def fail_requests(self) -> None:
        while self._requests:
            _, request = self._requests.popitem()
            request.listener.on_error(ReplicaLost("The engine has stopped."))

    def close(self) -> None:
        """Release the model runner, and wait for the disk cache's last writes."""
        self.batches.clear()
        if self.image_encoder:
            self.image_encoder.close()
        self._runner.close()
        if self._disk_cache:
            self._disk_cache.close()

    def _schedule(self) -> Schedule:
        """Ask the scheduler for a batch, and again when the disk cache or the tower unblocks a sequence."""
        schedule = self._scheduler.schedule()
        while (self._disk_cache and self._disk_cache.restore()) or self._encode_images():
            schedule = self._scheduler.schedule()
        return schedule

    def _encode_images(self) -> bool:
        """Keep the vision tower at work for the running requests. True if that changed what can be run."""
        if not self.image_encoder:
            return False
        requests = [self._requests[sequence] for sequence in self._scheduler.running if sequence.images]
        for request in requests:
            if not request.sequence.is_restoring:
                self._start(request)  # or it would time out in the queue while its images are encoded
        return self.image_encoder.update(requests, self.wakeup, self._fail)

    def _start(self, request: EngineRequest) -> None:
        if not request.started:
            request.started = True
            request.listener.on_start(request.sequence.num_computed_tokens)

    def _run(self, schedule: Schedule) -> None:
        """Add any draft tokens to a schedule, and start its forward pass."""
        # The rows of one adapter lie together, so that its weights are read once.
        requests = [self._requests[each] for each in sorted(schedule, key=lambda s: s.cache_key.fingerprint)]
        for request in requests:
            self._start(request)
        speculator = None if self._scheduler.oom_limit else self._speculator  # not while memory is short
        try:
            drafts = speculator.propose(schedule) if speculator else {}
            batch = ScheduledBatch(requests, schedule, drafts, self._kv_cache)
            batch.run(self._runner)
        except Exception as error:
            self._retry_or_fail(schedule, error)
        else:
            self.batches.append(batch)
            batch.logits.add_done_callback(lambda _: self.wakeup.set())

    def _sample(self, batch: ScheduledBatch) -> bool:
        """Compute the grammars' masks, and sample if the logits are on a GPU. False if the batch failed.

        On a CPU, each token is sampled as it is needed, by `next_token` in `_process_output`.
        """
        for scheduled in batch.valid_sequences():
            if scheduled.sample_rows:
                with self._fail_on_error(scheduled.request):
                    scheduled.mask = scheduled.request.listener.next_mask()  # overlaps with a GPU's work
        try:
            batch.sample_if_on_gpu()
        except Exception as error:
            self._retry_or_fail({s.request.sequence: s.num_tokens for s in batch.valid_sequences()}, error)
            return False
        return True

    def _process_outputs(self, batch: ScheduledBatch) -> None:
        for scheduled in batch.valid_sequences():
            with self._fail_on_error(scheduled.request):
                self._process_output(batch, scheduled)
        if self._speculator:
            self._speculator.observe([scheduled.computed for scheduled in batch.valid_sequences()])
        self._scheduler.relax_oom_limit()
        if self._disk_cache:
            for sequence in self._scheduler.running:
                self._disk_cache.save(sequence)

    def _process_output(self, batch: ScheduledBatch, scheduled: ScheduledSequence) -> None:
        """Commit one sequence's KV, give its new tokens to its listener, and verify its draft tokens."""
        request, sequence, rows = scheduled.request, scheduled.request.sequence, scheduled.sample_rows
        position = sequence.num_computed_tokens
        self._kv_cache.commit(sequence, scheduled.num_tokens)
        if sequence.needs_prompt_logits:
            request.listener.on_prompt_logits(position, batch.host_logits(request, scheduled.prompt_rows))

        num_accepted, wants_more = 0, True
        logits = batch.host_logits(request, rows) if request.needs_logits else [None] * len(rows)
        if batch.can_defer(scheduled):
            sequence.tokens.append(token := batch.next_token(scheduled, rows[0]))
            self._deferred[request] = token, logits[0]
            return
        for row, row_logits, draft_token in zip(rows, logits, [*scheduled.draft_tokens, None], strict=False):
            sequence.tokens.append(token := batch.next_token(scheduled, row))
            wants_more = request.listener.on_token(token, row_logits)
            if token != draft_token or not wants_more:
                break
            num_accepted += 1
        if self._speculator and scheduled.draft_tokens:
            self._speculator.accept(sequence, len(scheduled.draft_tokens), num_accepted)
        if not wants_more:
            if self._speculator:  # its blocks stay in the prefix cache, and may hold the drafter's KV too
                self._speculator.observe([scheduled.computed])
            self.remove_request(request)

    def _deliver_deferred(self, request: EngineRequest) -> None:
        """Give a listener its deferred token. If that is its last, its row in the next batch is ignored."""
        with self._fail_on_error(request):
            if not request.listener.on_token(*self._deferred.pop(request)):
                self.remove_request(request)

    def _retry_or_fail(self, schedule: Schedule, error: Exception) -> None:
        """Retry a batch that ran out of memory in smaller ones. Any other error fails its requests."""
        if not schedule:  # all of its sequences became invalid while it was in flight
            return
        if isinstance(error, torch.OutOfMemoryError | OutOfMemory) and self._scheduler.back_off(schedule):
            logger.warning("Out of memory: steps are cut to %s rows for a while.", self._scheduler.oom_limit)
            return
        for sequence in schedule:
            self._fail(self._requests[sequence], error)

    @contextmanager
    def _fail_on_error(self, request: EngineRequest) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: EngineRequest, error: Exception) -> None:
        if isinstance(error, torch.AcceleratorError):
            raise error  # every later call would fail too, so the engine stops and its replica is replaced
        if request in self._deferred:
            self._deliver_deferred(request)
            if request.sequence not in self._requests:  # it had no need of the batch that failed
                return
        self.remove_request(request)
        if not isinstance(error, RoundhouseError):
            logger.error("A generation failed", exc_info=error)
            error = ModelFault(f"Generation failed: {error!r}")
        request.listener.on_error(error)
