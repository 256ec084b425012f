"""The real `EngineCore.step` over a fake model, for property tests.

Seeded random requests arrive, are cancelled and exhaust the blocks. Each of the model's KV slots and
states records the weights and the prefix that it was computed from, so that any wrong reuse is seen.
"""

from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytest
import torch

from app.engine.core import EngineCore
from app.engine.kv_cache import disk
from app.engine.kv_cache.block_files import CorruptBlockFile
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.kv_cache.recurrent import RecurrentStates
from app.engine.kv_cache.sliding_window import SlidingWindowBlocks
from app.engine.request import EngineRequest
from app.engine.sampler import Sampler
from app.engine.scheduler import Scheduler
from app.engine.sequence import PrefixCacheKey, Sequence
from app.engine.speculation.drafter import Drafter
from app.engine.speculation.speculator import Speculator
from app.errors import OutOfMemory
from app.messages import SamplingParams

BLOCK_SIZE, WINDOW = 4, 6
ONE_HOT = np.eye(2, dtype=np.float32)
GREEDY = Sampler(SamplingParams(temperature=0), prompt_length=0)


def next_token(prefix):
    """The fake model's output, which depends on every token before it."""
    return (sum(prefix) + len(prefix) // 3) % 2


class FakeModelRunner:
    """A model runner and block copier. It reads a span's context from its caches, as a real model does."""

    nbytes = 1

    def __init__(self, max_in_flight):
        self.max_in_flight = max_in_flight
        self.kv = {}  # (block, offset) -> (weights, the tokens up to and including that slot's)
        self.window_kv, self.states = {}, {}  # the same, and by slot
        self.unfinished = []  # (future, logits or error), oldest first; only with several batches in flight
        self.out_of_memory = lambda tokens: False
        self.on_gpu = False  # if so, its logits are a tensor, and it raises its errors at once

    def execute_model(self, inputs):
        tokens, spans, logits_indices, *_ = inputs
        prefixes, new_tokens = [], iter(tokens)
        failed = self.out_of_memory(tokens)
        for span in spans:
            before = self.kv.get(self.slot(span.block_table, span.start - 1), (None, ()))
            prefix = before[1] if span.start else ()
            if span.start and not self._agrees(span, before):
                prefix = (-1,)  # the listener sees this, unless the batch builds on one that failed
            for index, position in enumerate(range(span.start, span.start + span.length)):
                prefixes.append(prefix := (*prefix, next(new_tokens)))
                self.kv[self.slot(span.block_table, position)] = entry = (
                    (None, ()) if failed else (span.lora, prefix)
                )
                if span.window_table:
                    self.window_kv[self.slot(span.window_table, position)] = entry
                if span.state_slots:
                    self.states[span.state_slots[index + 1]] = entry
        logits = ONE_HOT[[next_token(prefixes[index]) for index in logits_indices]]
        if self.on_gpu:
            if failed:
                raise OutOfMemory("No memory.")
            logits = torch.from_numpy(logits)
        self.unfinished.append((future := Future(), OutOfMemory("No memory.") if failed else logits))
        if self.max_in_flight == 1:
            self.finish_oldest()
        return future

    def _agrees(self, span, before):
        """Whether the state, or all of the window's KV, is that of the same weights and tokens."""
        if span.state_slots:
            return self.states.get(span.state_slots[0]) == before
        positions = range(max(0, span.start + 1 - WINDOW), span.start) if span.window_table else ()
        found = [self.window_kv.get(self.slot(span.window_table, position)) for position in positions]
        return found == [(before[0], before[1][: position + 1]) for position in positions]

    def finish_oldest(self):
        future, outcome = self.unfinished.pop(0)
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

    def stats(self):
        return {}

    def copy_out(self, block, window_block):
        offsets = range(BLOCK_SIZE)
        return [[(self.kv[block, offset], self.window_kv.get((window_block, offset))) for offset in offsets]]

    def copy_in(self, block, window_block, payload):
        for offset, (entry, window_entry) in enumerate(payload[0]):
            self.kv[block, offset], self.window_kv[window_block, offset] = entry, window_entry

    @staticmethod
    def slot(block_table, position):
        return block_table[position // BLOCK_SIZE], position % BLOCK_SIZE


class FakeStateCopier(NamedTuple):
    states: dict

    def copy_out(self, slot):
        return [self.states[slot]]

    def copy_in(self, slot, payload):
        [self.states[slot]] = payload


class RandomDrafter(Drafter):
    """A drafter whose tokens are right half of the time."""

    cost = 0.0

    def __init__(self, rng):
        self.rng = rng

    def propose(self, counts):
        return {sequence: self.rng.choices((0, 1), k=count) for sequence, count in counts.items()}


class FakeDisk:
    """The files and threads of a `DiskCache`. Work is done late and in any order, and some reads fail."""

    def __init__(self, rng):
        self.rng, self.blocks, self.backlog = rng, {}, []

    @cached_property
    def snapshots(self):
        return FakeDisk(self.rng)

    def submit(self, function, *args):
        self.backlog.append((Future(), function, args))
        return self.backlog[-1][0]

    def run_some(self):
        self.rng.shuffle(self.backlog)
        while self.backlog and self.rng.random() < 0.8:
            future, function, args = self.backlog.pop()
            try:
                future.set_result(function(*args))
            except CorruptBlockFile as error:
                future.set_exception(error)

    def read(self, block_hash):
        if block_hash not in self.blocks or self.rng.random() < 0.1:
            raise CorruptBlockFile
        return self.blocks[block_hash]

    def write(self, block_hash, payload, priority):
        self.blocks[block_hash] = payload

    def touch(self, block_hash, priority):
        return block_hash in self.blocks

    def clean_up(self):
        pass


class Listener:
    """A request listener that checks every token, and the KV that it was sampled from."""

    def __init__(self, simulation, sequence):
        self.simulation, self.sequence = simulation, sequence
        self.heard = list(sequence.tokens)

    def on_start(self, cached_tokens):
        self.sequence.cached_tokens = cached_tokens

    def next_mask(self):
        assert self.heard == self.sequence.tokens, "a grammar would lag behind"

    def on_token(self, token, logits):
        sequence = self.sequence
        on_gpu = self.simulation.runner.on_gpu  # then the next batch may have preempted it already
        self.simulation.check_kv(sequence, sequence.num_computed_tokens if on_gpu else len(self.heard))
        assert sequence in self.simulation.requests
        assert token == next_token(self.heard) == logits.argmax()
        self.heard.append(token)
        assert self.heard == sequence.tokens
        if is_last := not sequence.num_remaining_tokens or self.simulation.stops(self.heard):
            del self.simulation.requests[sequence]
        return not is_last

    def on_error(self, error):
        """Fail the test, unless a pipeline's batch ran out of memory with only one valid token left."""
        scheduler = self.simulation.scheduler
        if not (isinstance(error, OutOfMemory) and scheduler.max_in_flight > 1 and scheduler.oom_limit == 1):
            pytest.fail(error.message)  # the engine also reports a failed assertion in `on_token` here
        del self.simulation.requests[self.sequence]


class Simulation:
    """An engine core over a fake model, with its invariants checked at every step."""

    def __init__(
        self, num_blocks, budget, max_in_flight=1, drafter=None, files=None, limit=None, layers="full"
    ):
        self.runner, self.files = FakeModelRunner(max_in_flight), files
        window_blocks = (WINDOW + max(budget, BLOCK_SIZE) * max_in_flight) // BLOCK_SIZE + 2 + num_blocks // 4
        group = {
            "window": SlidingWindowBlocks(window_blocks, BLOCK_SIZE, WINDOW, budget),
            "recurrent": RecurrentStates(2 + num_blocks // 2, BLOCK_SIZE),
        }
        self.kv_cache = KVCacheManager(num_blocks, BLOCK_SIZE, group.get(layers))
        self.scheduler = Scheduler(self.kv_cache, budget, max_in_flight, limit)
        speculator = drafter and Speculator(drafter, self.kv_cache, max_tokens=6, full_batch=24)
        snapshots = files and layers == "recurrent" and (files.snapshots, FakeStateCopier(self.runner.states))
        storage = files and disk.DiskStorage(files, self.runner, snapshots or None)
        self.core = EngineCore(self.runner, self.scheduler, speculator, storage)
        self.requests = {}  # the unfinished ones by sequence, oldest first
        self.last_schedule = {}
        self.stops = lambda tokens: False
        self._schedule, self.scheduler.schedule = self.scheduler.schedule, self._checked_schedule

    def add(self, tokens, fingerprint, max_length, salt=None, extra_keys=()):
        key = PrefixCacheKey(fingerprint, salt, extra_keys)
        sequence = Sequence(tokens, key, max_length, lora=key)
        self.requests[sequence] = EngineRequest(sequence, GREEDY, Listener(self, sequence))
        self.core.add_request(self.requests[sequence])
        return sequence

    def cancel(self, sequence):
        self.core.remove_request(self.requests.pop(sequence))

    def step(self):
        """Run one engine step, and return the last schedule that it made."""
        if self.files:
            self.files.run_some()
        if self.runner.unfinished:
            self.runner.finish_oldest()
        progressed = self.core.step()
        is_waiting = self.runner.unfinished or (self.files and self.files.backlog)
        assert progressed or is_waiting or not self.requests, "nothing would wake the engine"
        for sequence in self.scheduler.running:
            self.check_kv(sequence, sequence.num_computed_tokens)
        held = {block for sequence in self.requests for block in sequence.block_table}
        stats = self.core.stats()
        assert len(held) == stats["kv_blocks_used"]
        assert stats.get("disk_blocks_pending", 0) <= disk.WRITE_QUEUE_BYTES
        return self.last_schedule

    def check_kv(self, sequence, num_tokens):
        kv, table, tokens = self.runner.kv, sequence.block_table, tuple(sequence.tokens)
        found = [kv[table[i // BLOCK_SIZE], i % BLOCK_SIZE] for i in range(num_tokens)]
        assert found == [(sequence.cache_key, tokens[: i + 1]) for i in range(num_tokens)]

    def run_random_requests(self, rng):
        num_blocks = self.kv_cache.num_blocks
        prompts = [[rng.randrange(2) for _ in range(num_blocks * BLOCK_SIZE)] for _ in range(3)]
        for _ in range(150):
            if rng.random() < 0.3:
                max_length = rng.randint(2, num_blocks * BLOCK_SIZE)
                self.add(rng.choice(prompts)[: rng.randrange(1, max_length)], rng.choice("ab"), max_length)
            if self.requests and rng.random() < 0.08:
                self.cancel(rng.choice(list(self.requests)))
            self.step()
        for _ in range((1 + self.runner.on_gpu) * sum(sequence.max_length for sequence in self.requests)):
            self.step()
        assert not self.requests
        whole_cache = Sequence([0] * num_blocks * BLOCK_SIZE, PrefixCacheKey("c"), max_length=0)
        assert not any(count for name, count in self.core.stats().items() if name.endswith("_used"))
        assert self.kv_cache.admit(whole_cache)
        assert sorted(whole_cache.block_table) == list(range(num_blocks))

    def _checked_schedule(self):
        scheduler = self.scheduler
        self.last_schedule = schedule = self._schedule()
        assert sum(n for s, n in schedule.items() if s.num_pending_tokens > 1) <= scheduler.prefill_budget
        if scheduler.oom_limit:
            assert sum(schedule.values()) <= scheduler.oom_limit
        elif scheduler.max_in_flight == 1:
            decodes = [sequence for sequence in scheduler.running if sequence.num_pending_tokens == 1]
            assert all(sequence in schedule for sequence in decodes), "a prefill or the disk stalled a stream"
            if self.requests and not self.files:
                assert next(iter(self.requests)) in schedule, "the oldest must always make progress"
        return schedule
