"""What a generator does differently while requests queue for it."""

import asyncio
import threading
from contextlib import aclosing

from app.engine.batch import ScheduledBatch
from app.messages import Attempt, Started
from tests.text.asking import request


def test_the_start_is_reported_before_the_prefill_so_that_no_timeout_wastes_it(start, monkeypatch):
    generator, reported, run, waits = start(), threading.Event(), ScheduledBatch.run, []
    monkeypatch.setattr(ScheduledBatch, "run", lambda *args: (waits.append(reported.wait(60)), run(*args)))

    async def ask():
        asked = request(max_tokens=1, attempt=Attempt(is_overloaded=True))
        async with aclosing(generator.generate(asked)) as events:
            assert isinstance(await anext(events), Started)
            reported.set()
            assert (await anext(events)).finish_reason == "length"

    asyncio.run(ask())
    assert set(waits) == {True}
