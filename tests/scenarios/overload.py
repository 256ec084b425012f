"""At ten times capacity every request gets an answer or a prompt 429 or 504, and goodput holds."""

import itertools
from collections.abc import Sequence

from tests.load import Body, closed_loop, errors, goodput, having, latency, open_loop
from tests.scenarios.promises import Figures, judge
from tests.scenarios.rig import Rig, completions

_SLOTS = 8  # and twice as many places in the queue


async def overload(
    rig: Rig,
    multiples: Sequence[int] = (1, 2, 10),
    seconds: float = 60,
    requests: int = 96,
    tokens: int = 256,
    overload_tokens: int | None = None,
    least_share: float = 0.9,
    refusal_s: float = 1,
) -> Figures:
    """It times `requests` at capacity, and then offers multiples of that rate. The last runs for `seconds`.

    `max_queue_wait_s` is half of what a full queue takes to drain, so both a 429 and a 504 can happen.
    No 504 does if the machine then runs twice as fast as it was timed. Longer answers under overload
    (`overload_tokens`) allow for that, but their goodput cannot be compared with the capacity.
    """
    limits = {"max_ongoing_requests": _SLOTS, "max_queued_requests": 2 * _SLOTS}
    rig.serve(1, **limits)
    bodies = completions(tokens)
    capacity = await _capacity(rig, [*itertools.islice(bodies, requests)])
    wait_s, usual = _SLOTS / capacity, rig.models["chat"]
    rig.models["chat"] = usual | {"max_queue_wait_s": wait_s}
    rig.redeploy(**limits)
    rig.models["chat"] = usual  # for whatever is deployed next

    goodputs, outcomes = {"capacity": await _capacity(rig, [*itertools.islice(bodies, requests)])}, []
    bodies = (body | {"max_tokens": overload_tokens or tokens} for body in bodies)
    async with rig.caller() as caller:
        for multiple in multiples:
            duration = seconds if multiple == multiples[-1] else seconds / 4
            results = await open_loop(caller.attempt, bodies, multiple * goodputs["capacity"], duration)
            goodputs[f"goodput at {multiple}x"] = goodput(results)
            outcomes += results

    share = goodput(results) / max(goodputs.values())
    full, late, failures = having(outcomes, 429), having(outcomes, 504), errors(outcomes, 429, 504)
    figures = {f"{name}, answers/s": value for name, value in goodputs.items()} | {
        "share of the peak": share,
        "requests": len(outcomes),
        "answers": len(having(outcomes, 200)),
        "refused with 429": len(full),
        "refused with 504": len(late),
        "other errors": len(failures),
        "median 429, s": latency(full, 50),
        "slowest 429, s": latency(full, 100),
        "max_queue_wait_s": wait_s,
        "slowest 504, s": latency(late, 100),
        "slowest answer, s": latency(having(outcomes, 200), 100),
    }
    promises = {
        f"no error but 429 and 504 {set(failures)}": not failures,
        "both are seen": bool(full and late),
        f"a 429 comes within {refusal_s} s": latency(full, 100) <= refusal_s,
        f"a 504 comes within {refusal_s} s of its time": latency(late, 100) <= wait_s + refusal_s,
        f"goodput stays at {least_share:.0%} of its peak": share >= least_share,
    }
    return judge(figures, promises)


async def _capacity(rig: Rig, bodies: list[Body]) -> float:
    async with rig.caller() as caller:
        await closed_loop(caller.attempt, bodies[:_SLOTS], _SLOTS)  # warms the kernels
        results, _ = await closed_loop(caller.attempt, bodies[_SLOTS:], _SLOTS)
    return goodput(results)
