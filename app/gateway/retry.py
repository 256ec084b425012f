"""One stream of events, however many replicas it takes."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from app.errors import ModelIdentityMismatch, ModelUnavailable, ReplicaLost
from app.gateway.backend import Backend
from app.messages import Delta, GenerateRequest, Progress, Started

# A request that kills replicas does so again at the same token, and is given up there.
_LOSSES_IN_A_ROW = 2
# It ran up to one delta's worth beyond what had arrived, so only this many show that it got further.
_DELTAS_PAST_A_LOSS = 3
_LOSSES = 8
_OTHER_WEIGHTS = 8  # tries that may meet a replica with other weights, as during a redeploy


async def with_failover(
    backend: Backend,
    request: GenerateRequest,
    patience_s: float | None,
    on_loss: Callable[[], None],
    shortage: Callable[[], str] = str,
) -> AsyncGenerator[Started | Delta]:
    """After a loss it goes on from the tokens that have arrived, on the same weights or not at all."""
    started: Started | None = None
    progress: dict[int, Progress] = {}
    losses = in_a_row = mismatches = 0
    while True:
        try:
            async with aclosing(backend.generate(request)) as events:
                async with asyncio.timeout(
                    patience_s if started else None
                ):  # until then, the gate's clock runs
                    first = await anext(events)
                if started is None:
                    assert isinstance(first, Started)
                    started = first
                    yield started
                fresh: Counter[int] = Counter()
                async for delta in events:
                    assert isinstance(delta, Delta)
                    progress.setdefault(delta.choice, Progress()).add(delta)
                    fresh[delta.choice] += 1
                    if fresh[delta.choice] == _DELTAS_PAST_A_LOSS:
                        in_a_row = 0
                    yield delta
                return
        except ReplicaLost:
            losses, in_a_row = losses + 1, in_a_row + 1
            if sum(choice.finished for choice in progress.values()) == len(request.prompts) * request.n:
                return
            remote = started and not started.fingerprint  # we never see its tokens
            if in_a_row == _LOSSES_IN_A_ROW or losses == _LOSSES or (remote and progress):
                raise
            on_loss()
        except ModelIdentityMismatch:
            mismatches += 1
            if started is None:
                raise
            if mismatches == _OTHER_WEIGHTS:
                raise ModelUnavailable("The replica was lost, and no other has the same weights.") from None
            await asyncio.sleep(0.25)
        except TimeoutError:
            raise ModelUnavailable(
                f"The replica was lost, and none took over within max_queue_wait_s.{shortage()}"
            ) from None
        request = replace(request, progress=progress, attempt=request.attempt + 1)
        if started:
            request = replace(
                request, target=replace(request.target, fingerprint=started.fingerprint or None)
            )
