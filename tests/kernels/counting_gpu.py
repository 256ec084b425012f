"""A stand-in for a GPU that computes nothing, and lists what the host asks of it.

Its tensors are on torch's meta device, so they have no values: the host can read one only by waiting.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tests.kernels.triton_device  # noqa: F401  # isort: skip (it skips the module where there is no Triton)

from triton.runtime.jit import KernelInterface

from app.kernels.cuda import graphs, selfcheck

META = torch.device("meta")
aten = torch.ops.aten


@dataclass
class Counts:
    """What the host asked for in some period."""

    launches: Counter = field(default_factory=Counter)  # by name, with those in the graphs that it replayed
    replays: int = 0
    copies: int = 0  # to or from the host, without waiting
    waits: int = 0
    allocated: int = 0  # bytes


class CountingGpu(TorchDispatchMode):
    """While it is entered, torch's operations and Triton's kernels on the meta device add to `counts`."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = Counts()
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, _: self._launcher(kernel))
        monkeypatch.setattr(graphs, "graph_capturer", lambda _: self._capture)
        monkeypatch.setattr(selfcheck, "quantized_error", lambda *_: 0)
        monkeypatch.setattr(selfcheck, "grouped_error", lambda *_: 0)
        # On the meta device, this would skip the copy that a GPU waits for.
        tensor = torch.tensor
        monkeypatch.setattr(torch, "tensor", lambda *args, device=None, **kw: tensor(*args, **kw).to(device))

    @contextmanager
    def count(self):
        outer, self.counts = self.counts, Counts()
        try:
            yield self.counts
        finally:
            self.counts = outer

    def _launcher(self, kernel):
        def launch(*args, **options):
            assert all(each.is_meta for each in args if isinstance(each, torch.Tensor)), kernel.__name__
            self.counts.launches[kernel.__name__] += 1

        return launch

    def _capture(self, launch):
        """Return a replay that checks what a capture needs: the host has no part in the work."""

        def replay():
            with self.count() as graph:
                launch()
            assert graph.waits == graph.copies == 0, "CUDA could not have captured this"
            self.counts.launches += graph.launches
            self.counts.allocated += graph.allocated
            self.counts.replays += 1

        return replay

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, counts = kwargs or {}, self.counts
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            counts.waits += 1
            return 1
        if operation is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            result = torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        else:
            result = operation(*args, **kwargs)  # raises if the result's shape depends on values
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in tensors + outputs) or operation.is_view:
            return result
        if any(not each.is_meta for each in [*outputs, *(each for each in tensors if each.ndim)]):
            counts.copies += bool(kwargs.get("non_blocking"))
            counts.waits += not kwargs.get("non_blocking")
        elif "empty" not in operation.__name__ and operation is not aten._unsafe_view.default:
            counts.launches[operation.__name__] += 1
        counts.allocated += sum(
            each.nbytes for each in outputs if each.is_meta and id(each) not in map(id, tensors)
        )
        return result
