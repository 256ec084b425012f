"""The generator's speed: a batch over many adapters, one sequence alone, and a long prompt."""

from collections.abc import Iterator
from itertools import cycle, islice

from benchmarks.gpu.driver import Driver, Request
from benchmarks.gpu.oracle import Oracle
from benchmarks.gpu.results import Figure
from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.timing import bandwidth, rates, timed
from benchmarks.gpu.weights import Decoder

RANK = 16


class Race:
    def __init__(self, model: Decoder, shape: Shape) -> None:
        self._shape = shape
        self._model, self._setting, self._work = model, model.setting, model.setting.work
        self._tokens = self._work.sequences * self._work.tokens_out
        self.adapters = [f"lora{index}" for index in range(self._work.adapters)]
        for name in self.adapters:
            model.save_adapter(name, RANK)

    def ours(self, driver: Driver) -> Iterator[Figure]:
        work, setting = self._work, self._setting
        for name in self.adapters:
            driver.load(name)
        batch = f"{work.sequences} sequences, {work.tokens_in} in and {work.tokens_out} out"
        bare = rates(self._tokens, driver.run, lambda: self._batch([None], work.tokens_out), setting)
        yield (base := Figure(f"generator: {batch}, tokens/s", bare, column=f"{work.sequences} sequences"))
        mixed = rates(self._tokens, driver.run, lambda: self._batch(self.adapters, work.tokens_out), setting)
        over = f"over {work.adapters} adapters"
        self._mixed = Figure(f"generator: the same {over}, tokens/s", mixed, column=over.capitalize())
        yield self._mixed
        yield Figure(
            "generator: adapters over base only", [self._mixed.median / base.median], self._target(0.9)
        )
        yield from self._alone(driver)
        prompts = rates(1, driver.run, lambda: [Request(self._model.prompt(work.long_prompt), 1)], setting)
        label = f"{work.long_prompt:,}-token prompt, ms"
        yield Figure(f"generator: {label}", [1000 / rate for rate in prompts], column=label)

    def in_four_bits(self, driver: Driver) -> Iterator[Figure]:
        """Time the same shape with quantised weights, after `ours`."""
        yield (alone := self._decoding(driver, "One sequence in 4 bits", None))
        yield Figure("generator: 4 bits over floats", [alone.median / self._floats.median], self._target(1))

    def peft(self, oracle: Oracle) -> Iterator[Figure]:
        """After `ours`."""
        oracle.generate(self._batch(self.adapters, 2))  # a whole batch is too slow a way to warm up
        seconds = timed(
            oracle.generate, lambda: self._batch(self.adapters, self._work.tokens_out), self._setting
        )
        yield (peft := Figure("PEFT's mixed-adapter generate, tokens/s", [self._tokens / s for s in seconds]))
        yield Figure("generator: adapters over PEFT", [self._mixed.median / peft.median], target=4)

    def _alone(self, driver: Driver) -> Iterator[Figure]:
        """A step must read every weight once, so bandwidth sets the least time that it can take."""
        yield (memory := Figure("memory bandwidth, GB/s", [rate / 1e9 for rate in bandwidth(self._setting)]))
        limit = 1e9 * memory.median / (driver.spec.num_parameters * self._setting.dtype.itemsize)
        self._floats = self._decoding(driver, "One sequence", None)
        for alone in self._floats, self._decoding(driver, "With an adapter", self.adapters[0]):
            yield alone
            share, target = alone.median / limit, self._shape.bandwidth_target
            yield Figure("generator: that as a share of the bandwidth's limit", [share], target)

    def _decoding(self, driver: Driver, label: str, adapter: str | None) -> Figure:
        requests = self._batch([adapter], self._work.tokens_out)[: 1 + self._work.repeats]
        _, *speeds = (1 / driver.run([request])[0].per_step for request in requests)  # one warms up
        return Figure(f"generator: {label.lower()}, decoded tokens/s", speeds, column=label)

    def _target(self, ratio: float) -> float | None:
        return ratio if self._shape.has_targets else None

    def _batch(self, adapters: list[str] | list[None], length: int) -> list[Request]:
        names = islice(cycle(adapters), self._work.sequences)
        return [Request(self._model.prompt(self._work.tokens_in), length, name) for name in names]
