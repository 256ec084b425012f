"""The disk cache's folder by itself. Run as a program, this file is a writer that never stops."""

import hashlib
import itertools
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from app.engine.kv_cache import block_files
from app.engine.kv_cache.block_files import LEDGER_FILE, TEMP_FILE, BlockFiles, CorruptBlockFile

SIZE = 200_000
FILE_SIZE = SIZE + 76


def store(folder, max_files=100, layout="panels float32"):
    return BlockFiles(folder, max_files * FILE_SIZE, layout, SIZE)


def block_hash(number):
    return hashlib.sha256(b"%d" % number).digest()


def payload(number):
    return np.tile(np.frombuffer(block_hash(number), np.uint8), SIZE // 32)


def write(files, numbers):
    return [files.write(block_hash(number), payload(number), priority=number * 10**9) for number in numbers]


def kept(files, numbers):
    """Return the blocks that have a file, and check each one's payload."""
    found = [number for number in numbers if files.path(block_hash(number)).exists()]
    assert all(np.array_equal(files.read(block_hash(number)), payload(number)) for number in found)
    return found


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.name != LEDGER_FILE)


def test_only_the_owner_can_read_what_is_written(tmp_path):
    umask = os.umask(0)
    try:
        write(files := store(tmp_path / "kv"), [1])
    finally:
        os.umask(umask)
    assert kept(files, [1, 2]) == [1]
    assert stat.S_IMODE(files.folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in files.folder.iterdir()] == [0o600] * 2


def test_no_byte_of_the_header_and_neither_end_of_the_payload_may_change(tmp_path):
    write(files := store(tmp_path), [1])
    path = files.path(block_hash(1))
    whole = path.read_bytes()
    for position in [*range(FILE_SIZE - SIZE + 1), FILE_SIZE - 1]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(CorruptBlockFile):
            files.read(block_hash(1))


@pytest.mark.parametrize("difference", ["layout", "version"])
def test_files_of_another_layout_or_version_are_never_read_as_ours(tmp_path, monkeypatch, difference):
    with monkeypatch.context() as patch:
        patch.setattr(block_files, "VERSION", block_files.VERSION + (difference == "version"))
        write(
            other := store(tmp_path, layout="slots bfloat16") if difference == "layout" else store(tmp_path),
            [1],
        )
        theirs = other.path(block_hash(1))
    files = store(tmp_path)
    assert not files.touch(block_hash(1), priority=0)
    theirs.rename(files.path(block_hash(1)))
    with pytest.raises(CorruptBlockFile):
        files.read(block_hash(1))


def test_a_pipe_or_a_link_is_neither_waited_on_nor_written_through(tmp_path):
    files, private_file = store(tmp_path), tmp_path / "private_file"
    private_file.write_text("mine")
    os.mkfifo(files.path(block_hash(1)))
    files.path(block_hash(2)).symlink_to(private_file)
    (tmp_path / TEMP_FILE).symlink_to(private_file)
    for number in (1, 2):
        with pytest.raises((CorruptBlockFile, OSError)):
            files.read(block_hash(number))
    write(files, [1, 2])
    assert (kept(files, [1, 2]), private_file.read_text()) == ([1, 2], "mine")


def test_only_the_least_recently_used_block_files_are_evicted(tmp_path):
    foreign_files = [tmp_path / name for name in ("notes.txt", "model.rhkv", "download.tmp", "0" * 64)]
    for path in foreign_files:
        path.touch()
        os.utime(path, (0, 0))
    write(files := store(tmp_path, max_files=4), [1, 2, 3, 4])
    assert files.touch(block_hash(1), priority=10**10) and files.touch(block_hash(1), priority=0)
    write(files, [5])
    assert kept(files, range(6)) == [1, 4, 5]
    assert write(files, [6, 2]) == [True, False], "a block must not evict one of a higher priority"
    store(tmp_path, max_files=2).clean_up()
    assert kept(files, range(7)) == [1]
    assert all(path.exists() for path in foreign_files)


def test_a_corrupt_ledger_and_a_deleted_folder_are_rebuilt(tmp_path):
    write(files := store(tmp_path / "kv", max_files=3), [1, 2, 3])
    (files.folder / LEDGER_FILE).write_text("nonsense")
    write(files, [4])
    assert kept(files, range(5)) == [3, 4]
    files.folder.rename(tmp_path / "gone")
    write(files, [5])
    assert kept(files, range(6)) == [5]


def test_writers_share_one_limit(tmp_path, monkeypatch):
    sizes, replace = [], Path.replace

    def measure_and_replace(path, target):
        sizes.append(bytes_in(tmp_path))
        replace(path, target)

    monkeypatch.setattr(Path, "replace", measure_and_replace)
    with ThreadPoolExecutor(3) as writers:
        list(writers.map(lambda first: write(store(tmp_path, max_files=10), range(first, 90, 3)), range(3)))
    assert max(sizes) == 10 * FILE_SIZE
    assert kept(store(tmp_path), range(90))[-3:] == [87, 88, 89]


def test_a_writer_killed_in_mid_write_leaves_nothing_wrong(tmp_path):
    files, temp_file = store(tmp_path, max_files=10), tmp_path / TEMP_FILE
    for _ in range(3):
        command = [sys.executable, "-m", "tests.engine.test_block_files", str(tmp_path)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as writer:
            try:
                assert writer.stdout.readline() == b"full\n"
                while not frozen_in_mid_write(writer, temp_file):
                    writer.send_signal(signal.SIGCONT)
                    time.sleep(0.001)
            finally:
                writer.kill()
        assert writer.returncode == -signal.SIGKILL and temp_file.exists()
        assert len(kept(files, range(100))) == len(list(tmp_path.glob("*.rhkv"))) > 5
        assert bytes_in(tmp_path) <= 10 * FILE_SIZE
    files.clean_up()
    assert not temp_file.exists()


def frozen_in_mid_write(writer, temp_file):
    writer.send_signal(signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
    return temp_file.exists()


if __name__ == "__main__":
    endless = store(Path(sys.argv[1]), max_files=10)
    for number in itertools.count():
        endless.write(block_hash(number % 100), payload(number % 100), time.time_ns())
        if number == 20:
            print("full", flush=True)
