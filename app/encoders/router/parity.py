"""Synthetic inputs that warm a router up in every bucket, and check a runner against the eager one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from app.encoders.micro_batches import FloatArray
from app.encoders.models.files import describe_error
from app.encoders.router.inputs import RouterBatch, RouterInput, RouterTokenizer
from app.encoders.router.runners import RouterRunner
from app.errors import LoadError

SAMPLE_TEXT = "Trains leave from platform 4 at 7:45, but not on Sundays. "
RTOL = {torch.float32: 0.0, torch.float16: 0.01, torch.bfloat16: 0.05}  # relative to the largest output


class ParityCheck(NamedTuple):
    """A batch, and the eager model's outputs for it."""

    batch: RouterBatch
    expected: FloatArray
    atol: float = 0.0  # the error that half precision may account for

    def verify(self, runner: RouterRunner) -> None:
        """Raise unless the runner gives the expected outputs."""
        outputs = runner(self.batch)
        error = np.abs(outputs - self.expected).max() if outputs.shape == self.expected.shape else np.inf
        if not error <= max(1e-3 * np.abs(self.expected).max(), self.atol):
            tokens = self.batch.ids.shape[1]
            raise ValueError(f"it differs from the eager model by {error:.2g} at {tokens} tokens")

    def passes(self, runner: RouterRunner) -> bool:
        try:
            self.verify(runner)
        except Exception:  # a module that cannot take this shape may raise anything
            return False
        return True


def checks_for_buckets(
    eager: RouterRunner, tokenizer: RouterTokenizer, buckets: list[int], dtype: torch.dtype
) -> tuple[list[ParityCheck], ParityCheck]:
    """Return single-input checks that cover every bucket, and a check that batching changes no output."""
    builder, smallest = _CheckBuilder(eager, tokenizer), buckets[0]
    inputs = builder.varied_inputs(smallest)
    unbatched = [builder.check(item, smallest) for item in inputs]
    expected = np.concatenate([check.expected for check in unbatched])
    batched = ParityCheck(tokenizer.collate(inputs, smallest), expected, _atol([expected], dtype))
    unbatched += [builder.check(builder.input(bucket - 1, bucket // 2), bucket) for bucket in buckets[1:]]
    return unbatched, batched


def checks_for_shapes(
    eager: RouterRunner, tokenizer: RouterTokenizer, shapes: Sequence[tuple[int, int]], dtype: torch.dtype
) -> list[ParityCheck]:
    """Return a check for each (batch size, bucket).

    A few inputs repeat to fill the batch, and each must get the outputs that it gets alone.
    """
    builder = _CheckBuilder(eager, tokenizer)
    inputs = {bucket: builder.varied_inputs(bucket) for bucket in sorted({bucket for _, bucket in shapes})}
    outputs = {
        bucket: np.concatenate([builder.check(item, bucket).expected for item in items])
        for bucket, items in inputs.items()
    }
    atol = _atol(outputs.values(), dtype)

    def check(batch_size: int, bucket: int) -> ParityCheck:
        indices = np.arange(batch_size) % len(inputs[bucket])
        batch = tokenizer.collate([inputs[bucket][index] for index in indices], bucket)
        return ParityCheck(batch, outputs[bucket][indices], atol)

    return [check(*shape) for shape in shapes]


def _atol(outputs: Iterable[FloatArray], dtype: torch.dtype) -> float:
    """Scale by the largest output of all, because logits near zero have no smaller a rounding error."""
    return RTOL[dtype] * max(float(np.abs(output).max()) for output in outputs)


class _CheckBuilder:
    """Makes synthetic inputs of given lengths, and runs the eager model on them."""

    def __init__(self, eager: RouterRunner, tokenizer: RouterTokenizer) -> None:
        self._eager = eager
        self._tokenizer = tokenizer
        [self._longest] = tokenizer.encode([SAMPLE_TEXT * tokenizer.max_length], "", (), truncate=True)
        self._rng = np.random.default_rng(0)

    def input(self, text_length: int, history_length: int) -> RouterInput:
        ids = self._longest.sequences[0]
        sequences = [ids[-text_length:], ids[:history_length]][: len(self._longest.sequences)]
        return RouterInput(sequences, tuple(self._rng.uniform(-1, 2, len(self._longest.features))))

    def varied_inputs(self, bucket: int) -> list[RouterInput]:
        """Return inputs with both padded and full sequences, and both random and default features."""
        half = (bucket + 1) // 2
        inputs = [self.input(half, bucket), self.input(1, half)]
        return [*inputs, replace(self.input(bucket, min(2, bucket)), features=self._longest.features)]

    def check(self, item: RouterInput, bucket: int) -> ParityCheck:
        batch = self._tokenizer.collate([item], bucket)
        try:
            return ParityCheck(batch, self._eager(batch))
        except Exception as error:
            raise LoadError(
                f"The model fails on ids of shape {list(batch.ids.shape)} and features of shape "
                f"{list(batch.features.shape)}: {describe_error(error)}"
            ) from error
