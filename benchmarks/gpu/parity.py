"""The fast path's logits against a reference's, which is made to follow the same tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle

import numpy as np
import torch

from benchmarks.gpu.driver import Answer, Driver, Request
from benchmarks.gpu.oracle import Oracle
from benchmarks.gpu.results import TOLERANCE, Check, Outputs, agreement, contrast, relative_errors
from benchmarks.gpu.weights import PROJECTIONS, Decoder

# By name: the rank, and the layers that it changes.
MIXED = {"narrow": (4, ("q_proj", "v_proj", "in_proj_qkv")), "wide": (64, PROJECTIONS)}
LATE = {"late": (24, PROJECTIONS)}
ADAPTERS = MIXED | LATE


@dataclass(frozen=True)
class Transcript:
    """What the fast path did."""

    model: Decoder
    cases: dict[str, list[Answer]]
    unread: list[Answer]  # whose logits stayed on the device

    @classmethod
    def record(cls, driver: Driver) -> "Transcript":
        model, work = driver.model, driver.model.setting.work

        def run(*adapters: str | None, needs_logits: bool = True) -> list[Answer]:
            pairs = zip(work.checked_prompts, cycle(adapters))
            requests = [Request(model.prompt(length), work.checked_tokens, name) for length, name in pairs]
            return driver.run(requests, needs_logits)

        cases = {"base model": run(None)}
        for name in MIXED:
            driver.load(name)
        cases["mixed ranks"] = run(None, *MIXED)
        driver.evict("wide")  # so that the next may take its place, where a graph might still look for it
        driver.load("late")
        cases["later adapter"] = run("late", "narrow")
        return cls(model, cases, run("late", None, "narrow", needs_logits=False))

    def against_driver(self, reference: Driver, label: str = "runtime torch") -> Iterator[Check]:
        for name in ADAPTERS:
            reference.load(name)
        for case, answers in self.cases.items():
            requests = [answer.request._replace(forced=answer.tokens) for answer in answers]
            theirs = [np.stack(answer.logits) for answer in reference.run(requests, needs_logits=True)]
            yield from self._compare(case, label, theirs)

    def against_oracle(self, oracle: Oracle) -> Iterator[Check]:
        dtype = self.model.setting.dtype
        for case, answers in self.cases.items():
            yield from self._compare(
                case, "PEFT", [oracle.logits(one, one.request.adapter) for one in answers]
            )

        shortfalls = [_shortfall(one.tokens, oracle.logits(one, one.request.adapter)) for one in self.unread]
        yield Check.at_most(
            "generator: greedy choice, short of PEFT's", float(np.max(shortfalls)), TOLERANCE[dtype]
        )

        answer = self.unread[-1]
        bare = oracle.logits(answer, None)
        for name in ADAPTERS:
            yield contrast(f"adapter '{name}' against none", oracle.logits(answer, name), bare, dtype)

    def against_float32(self, oracle_in: Callable[[torch.dtype], Oracle]) -> Iterator[Check]:
        """Check that it is about as close to PEFT in float32 as PEFT itself is in half precision."""
        answers = list(chain(*self.cases.values()))

        def logits(dtype: torch.dtype) -> Outputs:
            oracle = oracle_in(dtype)
            return np.concatenate([oracle.logits(one, one.request.adapter) for one in answers])

        exact, theirs = logits(torch.float32), logits(self.model.setting.dtype)
        ours = np.stack([row for answer in answers for row in answer.logits])
        for name, statistic, factor in ("median", np.median, 1.25), ("worst", np.max, 2):
            error, allowed = (float(statistic(relative_errors(each, exact))) for each in (ours, theirs))
            label = f"generator: {name} row's error, within {factor} of PEFT's {allowed:.3f}"
            yield Check.at_most(label, error, round(factor * allowed, 3))

    def _compare(self, case: str, reference: str, theirs: list[Outputs]) -> Iterator[Check]:
        ours = [np.stack(answer.logits) for answer in self.cases[case]]
        for phase, rows in {"prefill": slice(1), "decode": slice(1, None)}.items():
            sides = (np.concatenate([logits[rows] for logits in side]) for side in (ours, theirs))
            yield agreement(
                f"generator: {case}, {phase}, against {reference}", *sides, self.model.setting.dtype
            )


def _shortfall(tokens: list[int], logits: Outputs) -> float:
    """How far the worst choice lies below the best logit: near 0 for a near-tie, 1 for an average token."""
    best, chosen = logits.max(axis=1), logits[np.arange(len(tokens)), tokens]
    return float(((best - chosen) / (best - logits.mean(axis=1))).max())
