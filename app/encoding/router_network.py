"""What a router runs, whichever its runtime: a batch of turns in, a row of outputs for each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from app.encoding.passes import Vectors
from app.encoding.turns import Batch

Network = Callable[[Batch], Vectors]  # [turns, outputs]


class EagerNetwork(torch.nn.Module):
    """Gives an encoder, which takes no features, and a user's module, which does, one signature."""

    def __init__(
        self,
        module: torch.nn.Module,
        weights: str,
        device: torch.device,
        dtype: torch.dtype,
        takes_features: bool = False,
    ) -> None:
        super().__init__()
        self.module = module
        self.weights = weights  # their fingerprint
        self._device = device
        self._dtype = dtype
        self._takes_features = takes_features
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        extra = [features.to(self._dtype)] if self._takes_features else []
        outputs = self.module(ids, mask, *extra)
        if not isinstance(outputs, torch.Tensor):
            raise TypeError(f"the module gave a {type(outputs).__name__}, not a tensor of logits")
        return outputs

    def detach_from_files(self) -> None:
        """Weights may be maps of their files, which can be overwritten while a replica serves."""
        for weight in self.parameters():
            weight.data = weight.data.clone()

    @torch.inference_mode()
    def run(self, batch: Batch) -> Vectors:
        outputs: torch.Tensor = self(*(torch.from_numpy(array).to(self._device) for array in batch))
        return outputs.float().cpu().numpy().reshape(len(batch.features), -1)


class Probe(NamedTuple):
    """An input, and what the eager network makes of it."""

    batch: Batch
    expected: Vectors

    def verify(self, network: Network) -> None:
        outputs = network(self.batch)
        error = np.abs(outputs - self.expected).max() if outputs.shape == self.expected.shape else np.inf
        if not error <= 1e-3 * np.abs(self.expected).max():
            tokens = self.batch.ids.shape[1]
            raise ValueError(f"it differs from the eager model by {error:.2g} at {tokens} tokens")

    def passes(self, network: Network) -> bool:
        try:
            self.verify(network)
        except Exception:  # a module that cannot take this shape may say so in any way
            return False
        return True
