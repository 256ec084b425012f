"""A router's examples as tensors, and their division into cross-validation folds."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch

from app.config import RouterConfig
from app.encoders.micro_batches import group_by_length, halve_on_oom, run_micro_batches, token_budget
from app.encoders.models.encoder import Encoder
from app.encoders.router.examples import LabelledText
from app.encoders.router.inputs import RouterInput, RouterInputSpec, RouterTokenizer, stack_features

ProgressBar = Callable[[list[list[int]]], Iterable[list[int]]]  # wraps the micro-batches, as tqdm does


class RouterDataset(NamedTuple):
    """Tokenized examples with their labels."""

    labels: tuple[str, ...]
    tokenizer: RouterTokenizer
    inputs: list[RouterInput]
    targets: torch.Tensor  # [examples], indices into `labels`

    @classmethod
    def from_examples(cls, examples: Sequence[LabelledText], encoder: Encoder, config: RouterConfig) -> Self:
        """Sort and deduplicate the examples, so that neither order nor repeats change what is learnt."""
        distinct = sorted(set(examples))
        tokenizer = RouterTokenizer.for_encoder(encoder, config, RouterInputSpec.from_examples(distinct))
        inputs = [tokenizer.encode([e.text], e.history, e.features, truncate=True)[0] for e in distinct]
        labels = tuple(sorted({example.label for example in distinct}))
        targets = torch.tensor([labels.index(example.label) for example in distinct])
        return cls(labels, tokenizer, inputs, targets)

    @property
    def features(self) -> torch.Tensor:
        return torch.from_numpy(stack_features(self.inputs))

    @property
    def sample_weights(self) -> torch.Tensor:
        """Return weights that average 1, and give each label the same total however many examples it has."""
        counts = self.targets.bincount()
        return len(self.targets) / (counts.count_nonzero() * counts[self.targets])

    def subset(self, mask: torch.Tensor) -> Self:
        inputs = [item for item, keep in zip(self.inputs, mask.tolist(), strict=True) if keep]
        return self._replace(inputs=inputs, targets=self.targets[mask])

    def folds(self, count: int) -> list[torch.Tensor]:
        """Return the masks of stratified folds. A label's only example is in none of them."""
        order = torch.randperm(len(self.targets), generator=torch.Generator().manual_seed(0))
        order = order[self.targets[order].argsort(stable=True)]
        order = order[self.targets.bincount()[self.targets[order]] > 1]
        indices = torch.arange(len(self.targets))
        return [torch.isin(indices, order[fold::count]) for fold in range(min(count, len(order)))]

    def embed(self, encoder: Encoder, progress: ProgressBar = iter) -> torch.Tensor:
        """Return embeddings as [examples, num_sequences, dim]. It encodes each distinct sequence once."""
        distinct = list(dict.fromkeys(tuple(ids) for item in self.inputs for ids in item.sequences))
        groups = list(
            group_by_length(list(map(len, distinct)), token_budget(encoder.transformer.device.type))
        )
        forward = partial(halve_on_oom, encoder.run_padded)
        outputs = run_micro_batches(forward, list(map(list, distinct)), progress(groups))
        by_ids = dict(zip(distinct, outputs, strict=True))
        embeddings = [[by_ids[tuple(ids)] for ids in item.sequences] for item in self.inputs]
        return torch.from_numpy(np.array(embeddings))
