"""The timed work with images."""

import asyncio
import base64
import io
import random
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from benchmarks.inputs import Shape, Words
from benchmarks.workloads import TOKENS_OUT, Figures, Select
from tests.load import Body, Client, Stream, closed_loop, completion

PHOTO, BANNER = (640, 480), (1024, 256)  # SmolVLM cuts them into 13 and 5 tiles


class _ImageWorkload:
    async def warm_up(self, client: Client, select: Select, words: Words) -> None:
        await client.stream(_question(_image(BANNER, "warm-up"), words, 4) | select(None))


@dataclass(frozen=True)
class Look(_ImageWorkload):
    """Each client asks about an image of its own, and then asks another question about it."""

    clients: int
    size: Shape  # in pixels

    async def __call__(self, client: Client, select: Select, words: Words) -> Figures:
        images = [_image(self.size, words.text(8, 8)) for _ in range(self.clients)]
        first, second = (
            [_question(image, words, tokens) | select(None) for image in images] for tokens in (TOKENS_OUT, 4)
        )
        streams, seconds = await closed_loop(client.stream, first, self.clients)
        again, _ = await closed_loop(client.stream, second, self.clients)
        return {
            "tokens/s": sum(stream.tokens for stream in streams) / seconds,
            "first token, ms": 1000 * float(np.median([stream.first_token for stream in streams])),
            "second question, ms": 1000 * float(np.median([stream.first_token for stream in again])),
            "prompt tokens": streams[0].prompt_tokens,
        }


class Interrupt(_ImageWorkload):
    """One client reads a stream while another sends an image, and then a text of as many tokens."""

    async def __call__(self, client: Client, select: Select, words: Words) -> Figures:
        image = _question(_image(BANNER, words.text(8, 8)), words, 1)
        answer, by_image = await _pauses_during(image, client, select, words)
        text = completion(words.text(answer.prompt_tokens, answer.prompt_tokens), 1)
        _, by_text = await _pauses_during(text, client, select, words)
        return {
            "tokens/s beside an image": len(by_image) / sum(by_image),
            "longest pause, image, ms": 1000 * max(by_image),
            "longest pause, text, ms": 1000 * max(by_text),
            "image's first token, ms": 1000 * answer.first_token,
        }


async def _pauses_during(
    body: Body, client: Client, select: Select, words: Words
) -> tuple[Stream, list[float]]:
    """Return the answer to a request, and the pauses that another stream has until then."""
    chunks = asyncio.Queue[Stream]()
    # It samples, so that no server can draft its tokens.
    long = completion(words.text(16, 16), 960, temperature=1.5) | select(None)
    async with asyncio.TaskGroup() as group:
        reading = group.create_task(client.stream(long, chunks.put_nowait))
        other = await chunks.get()
        answer = await client.stream(body | select(None))
        while other.arrivals[-1] < answer.arrivals[0]:
            await asyncio.wait_for(chunks.get(), 10)  # a stream that ended too soon would hide pauses
        reading.cancel()
    return answer, [end - start for start, end in pairwise(other.arrivals) if end > answer.sent]


def _image(size: Shape, seed: str) -> str:
    """Return the data URL of a JPEG of random, blurred colours."""
    colours = Image.frombytes("RGB", (16, 16), random.Random(seed).randbytes(16 * 16 * 3))
    colours.resize(size).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _question(image: str, words: Words, tokens: int) -> Body:
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": words.text(8, 8)}]
    return completion([{"role": "user", "content": parts}], tokens)
