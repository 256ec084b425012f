"""Examples as tensors, and their division into folds."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from app.encoders.examples import Example
from app.encoders.models.encoder import Encoder
from app.encoders.passes import plan, token_budget, within_memory
from app.encoders.router.turns import Turn, TurnTokenizer, stack_features

Track = Callable[[list[list[int]]], Iterable[list[int]]]  # goes through the passes, and may show progress


class Dataset(NamedTuple):
    labels: tuple[str, ...]
    tokenizer: TurnTokenizer
    turns: list[Turn]
    targets: torch.Tensor  # [turns], indices into `labels`

    @classmethod
    def of(cls, examples: Sequence[Example], tokenizer: TurnTokenizer) -> "Dataset":
        """Neither the order of the rows nor their repeats change what is learnt."""
        distinct = sorted(set(examples))
        labels = tuple(sorted({example.label for example in distinct}))
        targets = torch.tensor([labels.index(example.label) for example in distinct])
        return cls(labels, tokenizer, tokenizer.encode_examples(distinct), targets)

    @property
    def features(self) -> torch.Tensor:
        return torch.from_numpy(stack_features(self.turns))

    @property
    def weights(self) -> torch.Tensor:
        """They average 1, and each label weighs the same however many rows it has."""
        counts = self.targets.bincount()
        return len(self.targets) / (counts.count_nonzero() * counts[self.targets])

    def where(self, chosen: torch.Tensor) -> "Dataset":
        turns = [turn for turn, kept in zip(self.turns, chosen.tolist(), strict=True) if kept]
        return self._replace(turns=turns, targets=self.targets[chosen])

    def folds(self, count: int) -> list[torch.Tensor]:
        """Masks that share out each label's rows evenly. A label's only row is in none of them."""
        order = torch.randperm(len(self.targets), generator=torch.Generator().manual_seed(0))
        order = order[self.targets[order].argsort(stable=True)]
        order = order[self.targets.bincount()[self.targets[order]] > 1]
        rows = torch.arange(len(self.targets))
        return [torch.isin(rows, order[fold::count]) for fold in range(min(count, len(order)))]

    def vectors(self, encoder: Encoder, track: Track = iter) -> torch.Tensor:
        """[turns, rows, dim]. Each distinct row is encoded once, among others of its length."""
        rows = list(dict.fromkeys(tuple(row) for turn in self.turns for row in turn.rows))
        found: dict[tuple[int, ...], np.ndarray] = {}
        for members in track(list(plan(list(map(len, rows)), token_budget(encoder.transformer.device)))):
            batch = [rows[index] for index in members]
            vectors = within_memory(encoder.run_padded, list(map(list, batch)))
            found.update(zip(batch, vectors, strict=True))
        return torch.from_numpy(np.array([[found[tuple(row)] for row in turn.rows] for turn in self.turns]))
