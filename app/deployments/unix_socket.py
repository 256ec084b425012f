"""Sends messages between two of a user's processes on one machine, for much less CPU than an actor call."""

import asyncio
import pickle
import struct
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

_LENGTH = struct.Struct("Q")
_RECEIVED = b"."


async def listen(folder: str, receive: Callable[[Any], None]) -> tuple[asyncio.Server, str]:
    """Return a server and its socket's path. While it is kept, it passes each message to `receive`."""

    async def read(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):  # the sender has ended
            while True:
                [length] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                receive(pickle.loads(await reader.readexactly(length)))
                writer.write(_RECEIVED)

    # Messages are pickles, so no other user may connect. Only its owner can enter a temporary folder.
    path = f"{tempfile.mkdtemp(prefix='', dir=folder)}/in"
    return await asyncio.start_unix_server(read, path), path


async def connect(path: str) -> Callable[[Any], Awaitable[None]]:
    """Return a function that sends one message at a time, and returns when it has been received."""
    reader, writer = await asyncio.open_unix_connection(path)

    async def send(message: Any) -> None:
        data = pickle.dumps(message)
        writer.write(_LENGTH.pack(len(data)) + data)
        await reader.readexactly(len(_RECEIVED))

    return send
