"""Property tests of the scheduler and the KV cache manager."""

import random

import pytest

from app.engine.kv_cache import disk
from tests.engine.simulation import BLOCK_SIZE, FakeDisk, RandomDrafter, Simulation

LAYERS = ["full", "window", "recurrent"]


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("seed", range(60))
def test_no_wrong_kv_no_leak_and_no_starvation(seed, layers):
    rng = random.Random(seed)
    drafter = RandomDrafter(rng) if seed % 3 else None
    Simulation(rng.randint(2, 16), rng.randint(1, 20), drafter=drafter, layers=layers).run_random_requests(
        rng
    )


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("seed", range(30))
def test_the_same_with_a_disk_that_is_slow_and_fails(seed, layers, monkeypatch):
    rng = random.Random(seed)
    files = FakeDisk(rng)
    monkeypatch.setattr(disk, "ThreadPoolExecutor", lambda *_: files)
    monkeypatch.setattr(disk, "WRITE_QUEUE_BYTES", 3)
    monkeypatch.setattr(disk, "READ_AHEAD_BYTES", 2)
    sizes = rng.randint(6, 16), rng.randint(1, 20)
    for _ in ("first start", "restart"):
        simulation = Simulation(*sizes, drafter=RandomDrafter(rng), files=files, layers=layers)
        simulation.run_random_requests(random.Random(seed))
    assert simulation.core.stats()["disk_blocks_restored"] > 0


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("seed", range(30))
def test_the_same_with_batches_in_flight_that_run_out_of_memory(seed, layers):
    rng = random.Random(seed)
    simulation = Simulation(
        rng.randint(6, 16), rng.randint(2, 20), 1 + seed % 3, RandomDrafter(rng), layers=layers
    )
    failures = []

    def out_of_memory(tokens):
        failures.append(len(tokens) > 4 and rng.random() < 0.3)
        return failures[-1]

    simulation.runner.out_of_memory = out_of_memory
    simulation.run_random_requests(rng)
    stats = simulation.core.stats()
    assert any(failures) and 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("seed", range(20))
def test_the_same_when_a_gpu_starts_a_batch_before_listeners_can_stop_their_sequences(
    seed, layers, monkeypatch
):
    rng = random.Random(seed)
    drafter, files = RandomDrafter(rng) if seed % 2 else None, FakeDisk(rng) if seed % 3 == 0 else None
    monkeypatch.setattr(disk, "ThreadPoolExecutor", lambda *_: files)
    monkeypatch.setattr(disk, "WRITE_QUEUE_BYTES", 3)
    simulation = Simulation(rng.randint(6, 16), rng.randint(2, 20), 1, drafter, files, layers=layers)
    simulation.runner.on_gpu = True
    simulation.runner.out_of_memory = lambda tokens: len(tokens) > 2 and rng.random() < 0.1
    simulation.stops = lambda tokens: rng.random() < 0.1
    simulation.run_random_requests(rng)


@pytest.mark.parametrize(("on_gpu", "order"), [(False, "BtBtBtBtBt"), (True, "BtBBtBtBtt")])
def test_only_a_gpu_starts_a_batch_before_it_processes_the_last_ones_token(on_gpu, order):
    simulation, events = Simulation(num_blocks=4, budget=16), []
    simulation.runner.on_gpu = on_gpu
    simulation.runner.out_of_memory = lambda tokens: events.append("B")
    simulation.stops = lambda tokens: events.append("t")
    finish(simulation, [1, 1], max_length=7)
    assert "".join(events) + "t" == order  # `stops` is not asked about the last token


@pytest.mark.parametrize("is_last", [False, True])
def test_a_deferred_token_comes_before_the_next_batchs_error_and_may_spare_its_request_that(is_last):
    simulation, events = Simulation(num_blocks=4, budget=16), []
    simulation.runner.on_gpu = True
    sequence = simulation.add([1, 1], "a", 9)
    simulation.requests[sequence].listener.on_error = lambda _: (
        events.append("error"),
        simulation.requests.clear(),
    )
    simulation.step(), simulation.step()
    simulation.stops = lambda tokens: events.append("token") or is_last
    simulation.runner.out_of_memory = lambda tokens: 1 / 0
    simulation.core.step()
    assert events == (["token"] if is_last else ["token", "error"])
    assert not simulation.core.is_busy and not simulation.kv_cache.num_used_blocks


def test_a_prefix_is_reused_only_under_the_same_weights():
    simulation = Simulation(num_blocks=16, budget=100)
    for fingerprint, num_scheduled in [("a", 12), ("a", 4), ("b", 12)]:
        sequence = simulation.add(list(range(12)), fingerprint, 13)
        assert simulation.step() == {sequence: num_scheduled}


def test_a_prefix_is_reused_only_under_the_same_salt_and_extra_keys():
    simulation = Simulation(num_blocks=48, budget=100)
    keys = [("a", None), ("a", ""), ("a", "None"), ("a", "b"), ("ab", ""), ("a", "\ud800")]
    keys += [("a", None, ("b",)), ("a", None, (("b", 1.0),)), ("a", None, (("b", 2.0),))]
    for num_scheduled in (12, 4):
        for fingerprint, *others in keys:
            sequence = simulation.add(list(range(12)), fingerprint, 13, *others)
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


def finish(simulation, tokens, max_length):
    sequence = simulation.add(list(tokens), "a", max_length)
    while simulation.requests:
        simulation.step()
    return sequence


def test_a_sequence_holds_only_the_blocks_of_its_window_and_its_next_chunk():
    simulation = Simulation(num_blocks=60, budget=8, layers="window")
    simulation.add([1] * 150, "a", 200)
    held = []
    while simulation.requests:
        simulation.step()
        held.append(simulation.core.stats()["window_blocks_used"])
    assert max(held) == 4
    assert finish(simulation, [1] * 150, 151).cached_tokens == 148


def test_snapshots_serve_a_repeat_a_next_turn_and_a_shared_start():
    simulation = Simulation(num_blocks=60, budget=8, layers="recurrent")
    first = finish(simulation, [0] * 10 + [1] * 12, max_length=43)
    assert finish(simulation, first.tokens[:22], 23).cached_tokens == 20
    assert finish(simulation, [*first.tokens, 0, 0], 46).cached_tokens == 40
    assert [finish(simulation, [0] * 10 + [ending] * 12, 23).cached_tokens for ending in (2, 3)] == [0, 8]
