"""Runs a router's model in eager PyTorch. The ONNX and compiled runners are built from this one."""

import torch

from app.encoders.micro_batches import FloatArray
from app.encoders.router.inputs import RouterBatch


class EagerRunner(torch.nn.Module):
    """A wrapper that gives one signature to an encoder and to a custom module, which also takes features."""

    def __init__(
        self,
        module: torch.nn.Module,
        fingerprint: str,
        device: torch.device,
        dtype: torch.dtype,
        takes_features: bool = False,
    ) -> None:
        super().__init__()
        self.module = module
        self.fingerprint = fingerprint  # of the weights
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

    def forward_flat(self, ids: torch.Tensor, mask: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Return [batch_size, outputs] in float32, whatever shape and dtype the module returns."""
        return self.forward(ids, mask, features).float().reshape(features.shape[0], -1)

    @torch.inference_mode()
    def run(self, batch: RouterBatch) -> FloatArray:
        return self.forward_flat(*(torch.from_numpy(array).to(self.device) for array in batch)).cpu().numpy()
