"""What the disk cache gains for a long prompt, across restarts of a real server."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from app.sources import cache_folder
from benchmarks.inputs import SMALL, Words
from benchmarks.servers import application, generator, roundhouse
from benchmarks.workloads import Figures
from tests.load import Body, Client, Stream, completion

PROMPT_TOKENS = 2000


async def after_restart(repeats: int) -> AsyncIterator[Figures]:
    """First token of a 2,000-token prompt after a restart, against cold: how many times sooner"""
    words = Words(SMALL, 0)

    async def start_and_ask(folder: str, body: Body) -> Stream:
        with roundhouse(application({"base": generator(SMALL, disk_cache={"path": folder})})) as server:
            async with Client(server.url) as client:
                await client.stream(completion(words.tokens(8), 1, model="base"))  # opens the connections
                stream = await client.stream(body)
            await asyncio.sleep(1)  # for the last writes
        return stream

    for _ in range(repeats):
        body = completion(words.tokens(PROMPT_TOKENS), 8, model="base")
        # Not the system's temporary folder, which may be in memory.
        with tempfile.TemporaryDirectory(dir=cache_folder("benchmarks")) as folder:
            cold = await start_and_ask(folder, body)
            _drop_from_page_cache(Path(folder))
            restored = await start_and_ask(folder, body)
        if restored.text != cold.text:
            raise RuntimeError("Restoring changed the text.")
        yield {
            "times sooner": cold.first_token / restored.first_token,
            "cold, ms": 1000 * cold.first_token,
            "restored, ms": 1000 * restored.first_token,
        }


def _drop_from_page_cache(folder: Path) -> None:
    """Drop the blocks from the page cache, on systems that can, so that they are read from the disk."""
    if hasattr(os, "posix_fadvise"):
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
