import asyncio
import errno
import gc
import os
import threading
import time
import weakref

import pytest

from app.config import GeneratorConfig
from app.engine.kv_cache.block_files import TEMP_FILE, BlockFiles
from app.engine.kv_cache.manager import hash_block, hash_cache_key
from app.engine.loading import load_base_model
from app.engine.sequence import PrefixCacheKey
from app.kernels.cpu import CpuKernels
from tests.text.asking import KV_TOKEN_BYTES, alone, answer, request

BLOCK = CpuKernels.block_size
POOL = 8  # blocks


@pytest.fixture
def replica(start, folder, tmp_path):
    def replica(adapters=(), max_gb=1):
        return start(
            adapters={name: folder / name for name in adapters},
            kv_cache_gb=POOL * BLOCK * KV_TOKEN_BYTES / 2**30,
            disk_cache={"path": str(tmp_path / "kv"), "max_gb": max_gb},
        )

    return replica


def prompt(number, blocks=4):
    """So many full blocks and a little more."""
    return list(range(1000 * number, 1000 * number + blocks * BLOCK + 3))


def ask(generator, tokens, model="base", **options):
    """The answer, once its blocks are on disk."""
    result = alone(generator, request(model, tokens, **{"max_tokens": 8} | options))
    while generator.stats()["running"] or generator.stats()["disk_blocks_pending"]:
        time.sleep(0.001)
    return result


def evict(generator):
    ask(generator, prompt(40, POOL - 1))


def files_of(generator, tokens, tmp_path):
    """The file of each full block, known by the key in its header, or None."""
    by_key = {path.read_bytes()[40:72]: path for path in (tmp_path / "kv").glob("*.rhkv")}
    key, paths = hash_cache_key(PrefixCacheKey(generator.info.fingerprint)), []
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        paths.append(by_key.get(key := hash_block(key, tokens[end - BLOCK : end])))
    return paths


def test_the_cold_text_after_eviction_in_another_replica_and_after_a_restart(replica):
    first, second = replica("ab"), replica("ab")
    cold = ask(first, prompt(1), "a", max_tokens=BLOCK)
    evict(first)
    for generator in (first, second):
        warm = ask(generator, prompt(1), "a", max_tokens=BLOCK)
        assert (cold.cached, warm.cached, warm.tokens) == (0, 4 * BLOCK, cold.tokens)
    assert first.stats()["disk_blocks_restored"] == second.stats()["disk_blocks_restored"] == 4
    assert second.stats()["disk_blocks_written"] == 1, "only what it computed: the answer"

    other = alone(second, request("b", prompt(1), max_tokens=BLOCK))
    assert other.cached == 0 and other.tokens != cold.tokens
    first.close()
    second.close()

    restarted = replica("ab")
    warm = ask(restarted, prompt(1), "b", max_tokens=BLOCK)
    assert (warm.cached, warm.tokens) == (4 * BLOCK, other.tokens)
    assert ask(restarted, prompt(1)[: 2 * BLOCK + 9] + prompt(2, 1), "a").cached == 2 * BLOCK
    assert ask(restarted, prompt(1) + cold.tokens, "a").cached == 5 * BLOCK, "an answer is stored too"


def test_neither_another_tenant_nor_scoring_reuses_a_block(replica):
    generator = replica()
    salts = [None, "", "north", "south"]
    for cached in (0, 4 * BLOCK):
        assert [ask(generator, prompt(1), cache_salt=salt).cached for salt in salts] == [cached] * 4
    assert generator.stats()["disk_blocks_restored"] > 0
    assert ask(generator, prompt(1), echo=True, logprobs=0).cached == 0


def test_a_damaged_file_is_a_miss_and_is_written_anew(replica, tmp_path):
    generator = replica()
    cold = ask(generator, prompt(1))
    _, neighbour, path, _ = files_of(generator, prompt(1), tmp_path)
    whole = path.read_bytes()
    damages = {
        "empty": b"",
        "truncated": whole[:-1],
        "overlong": whole + b"\0",
        "corrupt": whole[:100] + bytes([whole[100] ^ 64]) + whole[101:],
        "renamed": neighbour.read_bytes(),
        "foreign": os.urandom(len(whole)),
    }
    for damage, content in damages.items():
        evict(generator)
        path.write_bytes(content)
        warm = ask(generator, prompt(1))
        assert (warm.cached, warm.tokens) == (2 * BLOCK, cold.tokens), damage
        assert path.read_bytes() != content
    assert generator.stats()["disk_blocks_damaged"] == len(damages)
    evict(generator)
    assert ask(generator, prompt(1)).cached == 4 * BLOCK


def test_the_limit_takes_the_end_of_the_least_recently_used_prefix(replica, tmp_path):
    padding = 2 * 2 * (BLOCK - 12) * 2  # of a token's values: layers, heads, features, bytes
    file_size = 76 + (KV_TOKEN_BYTES + padding) * BLOCK
    generator = replica(max_gb=6.9 * file_size / 2**30)

    def kept(tokens):
        return [path is not None for path in files_of(generator, tokens, tmp_path)]

    for tokens in (prompt(1, 3), prompt(2, 3), prompt(1, 3), prompt(3, 1)):  # the third is a hit in memory
        ask(generator, tokens)
    assert [kept(prompt(1, 3)), kept(prompt(2, 3)), kept(prompt(3, 1))] == [[1, 1, 1], [1, 1, 0], [1]]
    ask(generator, prompt(4, 7))
    assert kept(prompt(4, 7)) == [True] * 6 + [False]


def test_a_full_disk_only_ends_the_writing(replica, tmp_path, monkeypatch, caplog):
    generator = replica()
    cold = ask(generator, prompt(1))

    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("pathlib.Path.replace", no_space)
    evict(generator)
    ask(generator, prompt(2))
    warm = ask(generator, prompt(1))
    assert (warm.cached, warm.tokens) == (4 * BLOCK, cold.tokens)
    assert (generator.stats()["disk_writable"], generator.stats()["disk_blocks_written"]) == (0, 4)
    assert caplog.text.count("No space left") == 1
    assert not (tmp_path / "kv" / TEMP_FILE).exists()


def test_others_go_on_during_a_restore_and_leaving_it_leaks_nothing(replica, monkeypatch):
    generator = replica()
    cold = ask(generator, prompt(1, 1))
    evict(generator)
    reading, go_on, read = threading.Event(), threading.Event(), BlockFiles.read

    def slow_read(files, key):
        reading.set()
        go_on.wait(60)
        return read(files, key)

    async def leave():
        waiting = asyncio.create_task(answer(generator, request(prompt=prompt(1, 1))))
        assert await asyncio.to_thread(reading.wait, 60)
        assert (await answer(generator, request(prompt=prompt(2), max_tokens=8))).finish == "length"
        assert not waiting.done()
        waiting.cancel()

    monkeypatch.setattr(BlockFiles, "read", slow_read)
    asyncio.run(leave())
    ask(generator, prompt(3, 0))
    assert generator.stats()["kv_blocks_used"] == 0
    go_on.set()
    warm = ask(generator, prompt(1, 1))
    assert (warm.cached, warm.tokens) == (BLOCK, cold.tokens)


def test_closing_finishes_the_writes_and_leaves_no_thread(replica, tmp_path, monkeypatch):
    generator, closing, write = replica(), threading.Event(), BlockFiles.write
    monkeypatch.setattr(BlockFiles, "write", lambda *arguments: closing.wait(60) and write(*arguments))
    alone(generator, request(prompt=prompt(1), max_tokens=1))
    threading.Timer(0.05, closing.set).start()
    generator.close()
    assert all(files_of(generator, prompt(1), tmp_path))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("disk-cache")]


def test_a_closed_engine_is_freed_without_the_collector(folder, tmp_path):
    config = GeneratorConfig(source="base", kv_cache_gb=0.001, disk_cache={"path": str(tmp_path)})
    gc.disable()  # a replica freezes what it has loaded, so no cycle among those objects is ever collected
    try:
        base = load_base_model(config, folder / "base", threads=1)
        engine = base.start_engine()
        engine.close()
        engine.cancel(None)
        references = [weakref.ref(each) for each in (engine, base.disk.files, base.disk.copier)]
        del engine, base
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
