"""Seeded random histories of arrivals, cancellations and exhaustion, against a model of the KV cache."""

import random
from concurrent.futures import Future

import pytest

from app.engine.kv_cache import disk as disk_cache
from app.engine.kv_cache.block_files import DamagedFile
from app.engine.kv_cache.block_pool import BlockPool
from app.engine.scheduler import Scheduler, Sequence

BLOCK = 4


class World:
    """Each slot of its cache records which weights and which prefix its KV was computed from."""

    def __init__(self, blocks, budget):
        self.scheduler = Scheduler(BlockPool(blocks), BLOCK, budget)
        self.cache = {}
        self.lengths = {}  # live sequences, oldest first, and the length at which each ends

    def arrive(self, tokens, fingerprint, length, salt=None):
        sequence = Sequence(tokens, fingerprint, length, salt=salt)
        self.lengths[sequence] = length
        self.scheduler.add(sequence)
        return sequence

    def leave(self, sequence):
        del self.lengths[sequence]
        self.scheduler.remove(sequence)

    def step(self):
        step = self.scheduler.schedule()
        assert sum(count for s, count in step.items() if s.pending > 1) <= self.scheduler.prefill_budget
        assert not self.lengths or next(iter(self.lengths)) in step, "the oldest must always move on"
        assert all(s in step for s in self.scheduler.running if s.pending == 1), "prefill stalled a stream"
        return self.compute(step)

    def compute(self, step):
        for sequence, count in step.items():
            self.cache |= self.slots(sequence, range(sequence.computed, sequence.computed + count))
        for sequence, count in step.items():
            assert self.slots(sequence, range(sequence.computed + count)).items() <= self.cache.items()
            self.scheduler.advance(sequence, count)
            if sequence.pending == 0:
                sequence.tokens.append(len(sequence.tokens) % 2)
                if len(sequence.tokens) >= self.lengths[sequence]:
                    self.leave(sequence)
        held = {block for sequence in self.lengths for block in sequence.blocks}
        assert len(held) + self.scheduler.pool.free == self.scheduler.pool.size
        return step

    @staticmethod
    def slots(sequence, positions):
        owner = sequence.fingerprint, sequence.salt
        return {
            (sequence.blocks[i // BLOCK], i % BLOCK): (owner, tuple(sequence.tokens[: i + 1]))
            for i in positions
        }


class SlowDisk:
    """Files and threads for a `DiskCache`. Work is done late and in any order, and some reads fail."""

    def __init__(self, rng):
        self.rng, self.blocks, self.backlog = rng, {}, []

    def submit(self, work, *arguments):
        self.backlog.append((Future(), work, arguments))
        return self.backlog[-1][0]

    def work(self, share):
        self.rng.shuffle(self.backlog)
        while self.backlog and self.rng.random() < share:
            future, work, arguments = self.backlog.pop()
            try:
                future.set_result(work(*arguments))
            except DamagedFile as error:
                future.set_exception(error)

    def read(self, key):
        if key not in self.blocks or self.rng.random() < 0.1:
            raise DamagedFile
        return self.blocks[key]

    def write(self, key, payload, rank):
        self.blocks[key] = payload

    def promote(self, key, rank):
        return key in self.blocks

    def tidy(self):
        pass


class WorldWithDisk(World):
    size = 1  # of a block, in bytes

    def __init__(self, blocks, budget, files):
        super().__init__(blocks, budget)
        self.files = files
        self.disk = disk_cache.DiskCache(files, self, self.scheduler, wake=lambda: None)

    def copy_out(self, block):
        return [self.cache[block, slot] for slot in range(BLOCK)]

    def copy_in(self, block, payload):
        self.cache |= {(block, slot): kv for slot, kv in enumerate(payload)}

    def arrive(self, *arguments):
        self.disk.add(super().arrive(*arguments))

    def leave(self, sequence):
        self.disk.remove(sequence)
        super().leave(sequence)

    def step(self):
        self.files.work(share=0.8)
        step = self.scheduler.schedule()
        while self.disk.restore():
            step = self.scheduler.schedule()
        assert step or self.files.backlog or not self.lengths, "nothing would wake the engine"
        assert all(s in step for s in self.scheduler.running if s.pending == 1), "the disk stalled a stream"
        self.compute(step)
        self.disk.save()
        assert self.disk.stats()["disk_blocks_pending"] <= disk_cache.WRITE_QUEUE_BYTES


@pytest.mark.parametrize("seed", range(60))
def test_no_wrong_kv_no_leak_and_no_starvation(seed):
    rng = random.Random(seed)
    live_through(World(blocks=rng.randint(2, 16), budget=rng.randint(1, 20)), rng)


@pytest.mark.parametrize("seed", range(30))
def test_nor_with_a_disk_that_is_slow_and_fails(seed, monkeypatch):
    rng = random.Random(seed)
    files = SlowDisk(rng)
    monkeypatch.setattr(disk_cache, "ThreadPoolExecutor", lambda *_: files)
    monkeypatch.setattr(disk_cache, "WRITE_QUEUE_BYTES", 3)
    monkeypatch.setattr(disk_cache, "READ_AHEAD_BYTES", 2)
    world = WorldWithDisk(rng.randint(6, 16), rng.randint(1, 20), files)
    live_through(world, rng)
    assert world.disk.stats()["disk_blocks_restored"] > 0


def live_through(world, rng):
    blocks = world.scheduler.pool.size
    stems = [[rng.randrange(2) for _ in range(blocks * BLOCK)] for _ in range(3)]
    for _ in range(150):
        if rng.random() < 0.3:
            length = rng.randint(2, blocks * BLOCK)
            world.arrive(rng.choice(stems)[: rng.randrange(1, length)], rng.choice("ab"), length)
        if world.lengths and rng.random() < 0.08:
            world.leave(rng.choice(list(world.lengths)))
        if world.scheduler.running and rng.random() < 0.2:  # as for drafted tokens
            sequence = rng.choice(world.scheduler.running)
            world.scheduler.reserve(sequence, rng.randint(0, sequence.limit - len(sequence.tokens)))
        world.step()
    for _ in range(sum(world.lengths.values())):
        world.step()
    assert not world.lengths
    assert sorted(world.scheduler.pool.acquire([], blocks)) == list(range(blocks))


def test_a_prefix_is_reused_only_under_the_same_weights():
    world = World(blocks=16, budget=100)
    for fingerprint, computed in [("a", 12), ("a", 4), ("b", 12)]:
        sequence = world.arrive(list(range(12)), fingerprint, 13)
        assert world.step() == {sequence: computed}


def test_a_prefix_is_reused_only_under_the_same_salt():
    world = World(blocks=32, budget=100)
    owners = [("a", None), ("a", ""), ("a", "None"), ("a", "b"), ("ab", ""), ("a", "\ud800")]
    for computed in (12, 4):
        for fingerprint, salt in owners:
            sequence = world.arrive(list(range(12)), fingerprint, 13, salt)
            assert world.step() == {sequence: computed}


def test_the_newest_is_preempted():
    world = World(blocks=2, budget=100)
    old, new = world.arrive([1] * 4, "a", 8), world.arrive([2] * 4, "a", 8)
    assert world.step() == {old: 4, new: 4}
    assert world.step() == {old: 1}
    assert (world.scheduler.preemptions, list(world.scheduler.waiting)) == (1, [new])


def test_a_long_prompt_does_not_shut_out_a_short_one():
    world = World(blocks=40, budget=16)
    long = world.arrive([1] * 100, "a", 101)
    assert world.step() == {long: 16}
    short = world.arrive([2] * 3, "a", 4)
    assert world.step() == {long: 13, short: 3}
