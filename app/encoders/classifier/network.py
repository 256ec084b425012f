"""What a router runs, whichever its runtime: a batch of turns in, a row of outputs for each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from app.encoders.models.checkpoints import LoadedModule
from app.encoders.passes import Vectors
from app.encoders.router.turns import Batch

Network = Callable[[Batch], Vectors]  # [turns, outputs]


class EagerNetwork(LoadedModule):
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
        self.device = device
        self._dtype = dtype
        self._takes_features = takes_features
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        extra = [features.to(self._dtype)] if self._takes_features else []
        outputs = self.module(ids, mask, *extra)
        if not isinstance(outputs, torch.Tensor):
            raise TypeError(f"the module gave a {type(outputs).__name__}, not a tensor of logits")
        return outputs

    def rows(self, ids: torch.Tensor, mask: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """[turns, outputs] in float32, whatever shape and type the module gives them."""
        return self.forward(ids, mask, features).float().reshape(features.shape[0], -1)

    @torch.inference_mode()
    def run(self, batch: Batch) -> Vectors:
        return self.rows(*(torch.from_numpy(array).to(self.device) for array in batch)).cpu().numpy()


class Probe(NamedTuple):
    """An input, and what the eager network makes of it."""

    batch: Batch
    expected: Vectors
    rounding: float = 0.0  # the error that half precision may account for

    def verify(self, network: Network) -> None:
        outputs = network(self.batch)
        error = np.abs(outputs - self.expected).max() if outputs.shape == self.expected.shape else np.inf
        if not error <= max(1e-3 * np.abs(self.expected).max(), self.rounding):
            tokens = self.batch.ids.shape[1]
            raise ValueError(f"it differs from the eager model by {error:.2g} at {tokens} tokens")

    def passes(self, network: Network) -> bool:
        try:
            self.verify(network)
        except Exception:  # a module that cannot take this shape may say so in any way
            return False
        return True
