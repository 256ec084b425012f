"""Inputs that warm a router up in every bucket, and hold one way of running it to another."""

from typing import NamedTuple

import numpy as np

from app.encoding.checkpoints import describe
from app.encoding.router_network import Network, Probe
from app.encoding.turns import Turn, TurnTokenizer
from app.errors import LoadError

SAMPLE = "Trains leave from platform 4 at 7:45, but not on Sundays. "


class Probes(NamedTuple):
    alone: list[Probe]  # one turn each
    together: Probe  # several turns, which must get what each gets alone


def make_probes(eager: Network, tokenizer: TurnTokenizer, buckets: list[int]) -> Probes:
    """Rows both padded and full, and features both as they default and at random."""
    [sample] = tokenizer.encode([SAMPLE * buckets[-1]], "", (), truncate=True)
    random = np.random.default_rng(0)

    def turn(text: int, history: int) -> Turn:
        rows = [sample.rows[0][-text:], sample.rows[0][:history]][: len(sample.rows)]
        return Turn(rows, tuple(random.uniform(-1, 2, len(sample.features))))

    def probe(turn: Turn, bucket: int) -> Probe:
        batch = tokenizer.batch([turn], bucket)
        try:
            return Probe(batch, eager(batch))
        except Exception as error:
            raise LoadError(
                f"The model fails on ids of shape {list(batch.ids.shape)} and features of shape "
                f"{list(batch.features.shape)}: {describe(error)}"
            ) from error

    smallest, half = buckets[0], (buckets[0] + 1) // 2
    short = [turn(half, smallest), turn(1, half), turn(smallest, 2)._replace(features=sample.features)]
    alone = [probe(each, smallest) for each in short]
    together = Probe(tokenizer.batch(short, smallest), np.concatenate([each.expected for each in alone]))
    return Probes(alone + [probe(turn(bucket - 1, bucket // 2), bucket) for bucket in buckets[1:]], together)
