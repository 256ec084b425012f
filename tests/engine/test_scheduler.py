"""Property tests of the scheduler and the KV cache manager, run through the real `EngineCore.step`.

Seeded random requests arrive, are cancelled and exhaust the blocks. The model is fake: each of its KV slots
records the weights and the prefix that it was computed from, so that any wrong reuse is seen.
"""

import random
from concurrent.futures import Future

import numpy as np
import pytest

from app.engine.core import EngineCore
from app.engine.kv_cache import disk
from app.engine.kv_cache.block_files import CorruptBlockFile
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.request import EngineRequest
from app.engine.sampler import Sampler
from app.engine.scheduler import Scheduler
from app.engine.sequence import PrefixCacheKey, Sequence
from app.engine.speculation import Speculator
from app.errors import OutOfMemory
from app.messages import SamplingParams

BLOCK_SIZE = 4
GREEDY = Sampler(SamplingParams(temperature=0), prompt_length=0)


def next_token(prefix):
    """The fake model's output, which depends on every token before it."""
    return (sum(prefix) + len(prefix) // 3) % 2


class FakeModelRunner:
    """A model runner and block copier. It reads a span's context from its KV cache, as a real model does."""

    block_bytes = 1

    def __init__(self, max_in_flight):
        self.max_in_flight = max_in_flight
        self.kv = {}  # (block, offset) -> (weights, the tokens up to and including that slot's)
        self.unfinished = []  # (future, logits or error), oldest first; only with several batches in flight
        self.out_of_memory = lambda tokens: False

    def execute_model(self, tokens, spans, logits_indices):
        prefixes, new_tokens = [], iter(tokens)
        failed = self.out_of_memory(tokens)
        for span in spans:
            prefix = (
                self.kv.get(self.slot(span.block_table, span.start - 1), (None, ()))[1] if span.start else ()
            )
            for position in range(span.start, span.start + span.length):
                prefixes.append(prefix := (*prefix, next(new_tokens)))
                self.kv[self.slot(span.block_table, position)] = (None, ()) if failed else (span.lora, prefix)
        logits = np.eye(2, dtype=np.float32)[[next_token(prefixes[index]) for index in logits_indices]]
        self.unfinished.append((future := Future(), OutOfMemory("No memory.") if failed else logits))
        if self.max_in_flight == 1:
            self.finish_oldest()
        return future

    def finish_oldest(self):
        future, outcome = self.unfinished.pop(0)
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

    def copy_out(self, block):
        return [self.kv[block, offset] for offset in range(BLOCK_SIZE)]

    def copy_in(self, block, payload):
        self.kv |= {(block, offset): entry for offset, entry in enumerate(payload)}

    @staticmethod
    def slot(block_table, position):
        return block_table[position // BLOCK_SIZE], position % BLOCK_SIZE


class RandomDrafter:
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

    def on_start(self, cached_tokens):
        pass

    def next_mask(self):
        return None

    def on_token(self, token, logits):
        sequence = self.sequence
        self.simulation.check_kv(sequence, len(sequence.tokens) - 1)
        assert token == next_token(sequence.tokens[:-1])
        if not sequence.num_remaining_tokens:
            del self.simulation.requests[sequence]
        return sequence.num_remaining_tokens > 0

    def on_error(self, error):
        """Fail the test, unless a pipeline's batch ran out of memory with only one valid token left."""
        scheduler = self.simulation.scheduler
        if not (isinstance(error, OutOfMemory) and scheduler.max_in_flight > 1 and scheduler.oom_limit == 1):
            pytest.fail(error.message)  # the engine also reports a failed assertion in `on_token` here
        del self.simulation.requests[self.sequence]


class Simulation:
    """An engine core over a fake model, with its invariants checked at every step."""

    def __init__(self, num_blocks, budget, max_in_flight=1, drafter=None, files=None, limit=None):
        self.runner, self.files = FakeModelRunner(max_in_flight), files
        self.kv_cache = KVCacheManager(num_blocks, BLOCK_SIZE)
        self.scheduler = Scheduler(self.kv_cache, budget, max_in_flight, limit)
        speculator = drafter and Speculator(drafter, self.kv_cache, max_tokens=6, full_batch=24)
        storage = files and disk.DiskStorage(files, self.runner)
        self.core = EngineCore(self.runner, self.scheduler, speculator, storage)
        self.requests = {}  # the unfinished ones by sequence, oldest first
        self.last_schedule = {}
        self._schedule, self.scheduler.schedule = self.scheduler.schedule, self._checked_schedule

    def add(self, tokens, fingerprint, max_length, salt=None):
        key = PrefixCacheKey(fingerprint, salt)
        sequence = Sequence(tokens, key, max_length)
        self.requests[sequence] = EngineRequest(sequence, fingerprint, key, GREEDY, Listener(self, sequence))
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
        found = [self.runner.kv[self.runner.slot(sequence.block_table, i)] for i in range(num_tokens)]
        assert found == [(sequence.cache_key, tuple(sequence.tokens[: i + 1])) for i in range(num_tokens)]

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
        for _ in range(sum(sequence.max_length for sequence in self.requests)):
            self.step()
        assert not self.requests
        whole_cache = Sequence([0] * num_blocks * BLOCK_SIZE, PrefixCacheKey("c"), max_length=0)
        assert self.kv_cache.allocate_slots(whole_cache)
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


@pytest.mark.parametrize("seed", range(60))
def test_no_wrong_kv_no_leak_and_no_starvation(seed):
    rng = random.Random(seed)
    drafter = RandomDrafter(rng) if seed % 3 else None
    Simulation(rng.randint(2, 16), rng.randint(1, 20), drafter=drafter).run_random_requests(rng)


@pytest.mark.parametrize("seed", range(30))
def test_the_same_with_a_disk_that_is_slow_and_fails(seed, monkeypatch):
    rng = random.Random(seed)
    files = FakeDisk(rng)
    monkeypatch.setattr(disk, "ThreadPoolExecutor", lambda *_: files)
    monkeypatch.setattr(disk, "WRITE_QUEUE_BYTES", 3)
    monkeypatch.setattr(disk, "READ_AHEAD_BYTES", 2)
    simulation = Simulation(rng.randint(6, 16), rng.randint(1, 20), drafter=RandomDrafter(rng), files=files)
    simulation.run_random_requests(rng)
    assert simulation.core.stats()["disk_blocks_restored"] > 0


@pytest.mark.parametrize("seed", range(30))
def test_the_same_with_batches_in_flight_that_run_out_of_memory(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.randint(6, 16), rng.randint(2, 20), 1 + seed % 3, RandomDrafter(rng))
    failures = []

    def out_of_memory(tokens):
        failures.append(len(tokens) > 8 and rng.random() < 0.3)
        return failures[-1]

    simulation.runner.out_of_memory = out_of_memory
    simulation.run_random_requests(rng)
    stats = simulation.core.stats()
    assert any(failures) and 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


def test_a_prefix_is_reused_only_under_the_same_weights():
    simulation = Simulation(num_blocks=16, budget=100)
    for fingerprint, num_scheduled in [("a", 12), ("a", 4), ("b", 12)]:
        sequence = simulation.add(list(range(12)), fingerprint, 13)
        assert simulation.step() == {sequence: num_scheduled}


def test_a_prefix_is_reused_only_under_the_same_salt():
    simulation = Simulation(num_blocks=32, budget=100)
    keys = [("a", None), ("a", ""), ("a", "None"), ("a", "b"), ("ab", ""), ("a", "\ud800")]
    for num_scheduled in (12, 4):
        for fingerprint, salt in keys:
            sequence = simulation.add(list(range(12)), fingerprint, 13, salt)
            assert simulation.step() == {sequence: num_scheduled}


def test_the_newest_is_preempted():
    simulation = Simulation(num_blocks=2, budget=100)
    old, new = simulation.add([1] * 4, "a", 8), simulation.add([2] * 4, "a", 8)
    assert simulation.step() == {old: 4, new: 4}
    assert simulation.step() == {old: 1}
    assert (simulation.scheduler.num_preemptions, list(simulation.scheduler.waiting)) == (1, [new])


def test_a_long_prompt_does_not_block_a_short_one():
    simulation = Simulation(num_blocks=40, budget=16)
    long = simulation.add([1] * 100, "a", 101)
    assert simulation.step() == {long: 16}
    short = simulation.add([2] * 3, "a", 4)
    assert simulation.step() == {long: 13, short: 3}


def test_max_batch_tokens_bounds_prefill_and_decode_together():
    simulation = Simulation(num_blocks=40, budget=5, limit=5)
    for index in range(8):
        simulation.add([index % 2] * (3 + index), f"weights {index}", max_length=16)
    sizes = []
    while simulation.requests:
        sizes.append(sum(simulation.step().values()))
    assert max(sizes) == 5


def test_freed_blocks_are_reused_before_untouched_ones_unless_they_are_cached():
    simulation = Simulation(num_blocks=40, budget=16)
    for index in range(10):  # none fills a block
        simulation.add([1], f"weights {index}", max_length=BLOCK_SIZE)
        while simulation.requests:
            simulation.step()
    for _ in range(10):  # all share two full blocks, and need a third
        simulation.add([1] * (2 * BLOCK_SIZE + 1), "weights", max_length=3 * BLOCK_SIZE)
        while simulation.requests:
            simulation.step()
    assert {block for block, _ in simulation.runner.kv} == {0, 1, 2}
