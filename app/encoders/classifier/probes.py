"""Inputs that warm a router up in every bucket, and hold one way of running it to another."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from app.encoders.classifier.network import Network, Probe
from app.encoders.models.checkpoints import describe
from app.encoders.passes import Vectors
from app.encoders.router.turns import Turn, TurnTokenizer
from app.errors import LoadError

SAMPLE = "Trains leave from platform 4 at 7:45, but not on Sundays. "
ROUNDING = {torch.float32: 0.0, torch.float16: 0.01, torch.bfloat16: 0.05}  # as shares of the largest output


class Probes(NamedTuple):
    alone: list[Probe]  # one turn each
    together: Probe  # several turns, which must get what each gets alone


def make_probes(
    eager: Network, tokenizer: TurnTokenizer, buckets: list[int], dtype: torch.dtype = torch.float32
) -> Probes:
    """Rows both padded and full, and features both as they default and at random."""
    samples, smallest = _Samples(eager, tokenizer), buckets[0]
    short = samples.varied(smallest)
    alone = [samples.probe(turn, smallest) for turn in short]
    expected = np.concatenate([each.expected for each in alone])
    together = Probe(tokenizer.batch(short, smallest), expected, _rounding([expected], dtype))
    longer = [samples.probe(samples.turn(bucket - 1, bucket // 2), bucket) for bucket in buckets[1:]]
    return Probes(alone + longer, together)


def probes_of_shapes(
    eager: Network, tokenizer: TurnTokenizer, shapes: Sequence[tuple[int, int]], dtype: torch.dtype
) -> list[Probe]:
    """One for each (turns, bucket). A few turns repeat to fill it, and must get what each gets alone."""
    samples = _Samples(eager, tokenizer)
    turns = {bucket: samples.varied(bucket) for bucket in sorted({bucket for _, bucket in shapes})}
    outputs = {
        bucket: np.concatenate([samples.probe(turn, bucket).expected for turn in own])
        for bucket, own in turns.items()
    }
    rounding = _rounding(outputs.values(), dtype)

    def probe(count: int, bucket: int) -> Probe:
        picks = np.arange(count) % len(turns[bucket])
        batch = tokenizer.batch([turns[bucket][pick] for pick in picks], bucket)
        return Probe(batch, outputs[bucket][picks], rounding)

    return [probe(*shape) for shape in shapes]


def _rounding(outputs: Iterable[Vectors], dtype: torch.dtype) -> float:
    """By the largest of all, as one turn's logits may be near zero and its rounding no smaller for that."""
    return ROUNDING[dtype] * max(float(np.abs(each).max()) for each in outputs)


class _Samples:
    def __init__(self, eager: Network, tokenizer: TurnTokenizer) -> None:
        self._eager = eager
        self._tokenizer = tokenizer
        [self._full] = tokenizer.encode([SAMPLE * tokenizer.max_length], "", (), truncate=True)
        self._random = np.random.default_rng(0)

    def turn(self, text: int, history: int) -> Turn:
        tokens = self._full.rows[0]
        rows = [tokens[-text:], tokens[:history]][: len(self._full.rows)]
        return Turn(rows, tuple(self._random.uniform(-1, 2, len(self._full.features))))

    def varied(self, bucket: int) -> list[Turn]:
        half = (bucket + 1) // 2
        turns = [self.turn(half, bucket), self.turn(1, half)]
        return [*turns, self.turn(bucket, min(2, bucket))._replace(features=self._full.features)]

    def probe(self, turn: Turn, bucket: int) -> Probe:
        batch = self._tokenizer.batch([turn], bucket)
        try:
            return Probe(batch, self._eager(batch))
        except Exception as error:
            raise LoadError(
                f"The model fails on ids of shape {list(batch.ids.shape)} and features of shape "
                f"{list(batch.features.shape)}: {describe(error)}"
            ) from error
