"""Messages between the processes of one node."""

import asyncio
import stat
import tempfile
from pathlib import Path

import pytest

from app.deployments import unix_socket


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # a socket's path must be short
        yield name


def test_a_message_of_any_size_has_arrived_when_it_has_been_sent(folder):
    async def run():
        _server, path = await unix_socket.listen(folder, (received := []).append)
        senders = [await unix_socket.connect(path) for _ in range(2)]
        for index, message in enumerate([[], [(1, "a")], "x" * 2**23, None]):
            await senders[index % 2](message)
            assert received[index:] == [message]

    asyncio.run(run())


def test_no_other_user_can_reach_the_socket(folder):
    path = Path(asyncio.run(unix_socket.listen(folder, print))[1])
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert len(str(path.relative_to(folder))) <= len("plasma_store")


def test_a_message_that_was_not_received_is_an_error(folder):
    async def run():
        _server, path = await unix_socket.listen(folder, int)
        send = await unix_socket.connect(path)
        await send("1")
        with pytest.raises(asyncio.IncompleteReadError):
            await send("not a number")

    asyncio.run(run())
