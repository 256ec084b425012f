"""The runners, which turn any number of tokenized inputs into forward passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from app.encoders.executor import ForwardExecutor
from app.encoders.micro_batches import (
    FloatArray,
    group_by_length,
    halve_on_oom,
    run_micro_batches,
    token_budget,
)
from app.encoders.models.tokenizer import TokenizedInput

InputT = TypeVar("InputT", bound=Sized)  # its length is its number of tokens


@dataclass(frozen=True)
class EncoderRow(TokenizedInput):
    """A tokenized input, with the head that gives its output and the adapter that it runs with."""

    head: Any = None  # hashable, and of a type that the runner knows
    lora: Any = None  # a `LoRAWeights`


class Runner(ABC, Generic[InputT]):
    """The base class of a way to run a model. Calls from several threads interleave between micro-batches."""

    def __init__(self, executor: ForwardExecutor) -> None:
        self.executor = executor

    @abstractmethod
    def group(self, inputs: list[InputT]) -> Iterable[list[int]]:
        """Return the indices of the inputs in each micro-batch."""

    @abstractmethod
    def forward(self, inputs: list[InputT]) -> Sequence[FloatArray]:
        """Run the model on one micro-batch, which may mix the inputs of several requests."""

    def run(self, inputs: list[InputT]) -> list[FloatArray]:
        with self.executor.active_caller():
            return run_micro_batches(self.execute, inputs, self.group(inputs))

    def execute(self, inputs: list[InputT]) -> Sequence[FloatArray]:
        """Run one micro-batch on the executor, and wait for it."""
        return self.executor.submit(halve_on_oom, self.forward, inputs).result()


class PaddedRunner(Runner[EncoderRow]):
    """A runner for a torch module, which takes padded batches of rows that have the same head."""

    def __init__(
        self, run_padded: Callable[[list[EncoderRow]], FloatArray], device: str, executor: ForwardExecutor
    ) -> None:
        super().__init__(executor)
        self._run_padded, self._budget = run_padded, token_budget(device)

    def group(self, inputs: list[EncoderRow]) -> Iterable[list[int]]:
        for head in dict.fromkeys(row.head for row in inputs):  # most models have only one
            own = [index for index, row in enumerate(inputs) if row.head == head]
            for places in group_by_length([len(inputs[index]) for index in own], self._budget):
                yield [own[place] for place in places]

    def forward(self, inputs: list[EncoderRow]) -> list[FloatArray]:
        return list(self._run_padded(inputs))
