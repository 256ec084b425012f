"""At ten times capacity every request gets an answer or a prompt 429 or 504, and goodput holds."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.cluster.promises import Figures, judge
from benchmarks.cluster.rig import Rig
from benchmarks.cluster.traffic import Outcome, completions, errors, having, latency, open_loop
from benchmarks.load import closed_loop

_SLOTS = 8  # and as many places in the queue


async def overload(
    rig: Rig,
    multiples: Sequence[int] = (1, 2, 10),
    requests: int = 24,
    rounds: int = 2,
    tokens: int = 256,
    least_share: float = 0.8,
    refusal_s: float = 1,
) -> Figures:
    """Each round times `requests` at capacity, and then offers each multiple of that rate for as long."""
    rig.serve(1, max_ongoing_requests=_SLOTS, max_queued_requests=_SLOTS)
    bodies, outcomes = completions(tokens), []
    goodputs: defaultdict[str, list[float]] = defaultdict(list)
    async with rig.caller() as caller:
        await closed_loop(caller.attempt, itertools.islice(bodies, _SLOTS), _SLOTS)  # warms the kernels
        for _ in range(rounds):
            results, seconds = await closed_loop(caller.attempt, itertools.islice(bodies, requests), _SLOTS)
            goodputs["capacity"].append(capacity := _goodput(results))
            outcomes += results
            for multiple in multiples:
                results = await open_loop(caller.attempt, bodies, multiple * capacity, seconds)
                goodputs[f"goodput at {multiple}x"].append(_goodput(results))
                outcomes += results

    means = {f"{name}, answers/s": statistics.mean(values) for name, values in goodputs.items()}
    *_, at_most_load = means.values()
    share = at_most_load / max(means.values())
    refusals, failures = having(outcomes, 429, 504), errors(outcomes, 429, 504)
    figures = means | {
        "share of the peak": share,
        "requests": len(outcomes),
        "answers": len(having(outcomes, 200)),
        "refused with 429": len(having(outcomes, 429)),
        "refused with 504": len(having(outcomes, 504)),
        "other errors": len(failures),
        "median refusal, s": latency(refusals, 50),
        "slowest refusal, s": latency(refusals, 100),
        "slowest answer, s": latency(having(outcomes, 200), 100),
    }
    promises = {
        f"no error but 429 and 504 {set(failures)}": not failures,
        "the load is more than is served": bool(refusals),
        f"every refusal comes within {refusal_s} s": latency(refusals, 100) <= refusal_s,
        f"goodput stays above {least_share:.0%} of its peak": share > least_share,
    }
    return judge(figures, promises)


def _goodput(outcomes: list[Outcome]) -> float:
    seconds = max(each.ended for each in outcomes) - min(each.sent for each in outcomes)
    return len(having(outcomes, 200)) / seconds
