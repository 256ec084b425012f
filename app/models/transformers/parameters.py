"""Letting an adapter replace the parameters that stay with torch: norms, their biases, learnt positions.

Such a module is run again with the adapter's parameters, and the adapter's rows are taken from that.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from app.kernels.interface import Span
from app.models.layers import Batch
from app.models.transformers.layers import Step

_PROBE_TOKENS = 13  # unlike any number of heads or features, so that the axis of the tokens stands out


class TorchParameters:
    def __init__(self, model: Any, step: Step) -> None:
        self._model = model
        self.by_name: dict[str, Tensor] = {name: p.data for name, p in model.named_parameters() if p.numel()}
        self._token_axes = self._find_token_axes(step)
        self.fixed = frozenset(name for name in self.by_name if _owner(name) not in self._token_axes)

    @contextmanager
    def replaced_for(self, batch: Batch) -> Iterator[None]:
        """Hooks slow a module down, so they are there only for a step that needs them."""
        with ExitStack() as hooks:
            for delta, rows in batch.corrected:
                for name in set(map(_owner, delta.parameters)):
                    module = self._model.get_submodule(name)
                    twin = copy.copy(module)
                    twin._parameters = {
                        key: delta.parameters.get(f"{name}.{key}", base)
                        for key, base in module._parameters.items()
                    }
                    hook = partial(_take_rows, twin, (slice(None),) * self._token_axes[name] + (rows,))
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _find_token_axes(self, step: Step) -> dict[str, int]:
        """For each module that holds no other and gives one tensor, where that tensor has the tokens."""
        axes = {}

        def listen(name: str, module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.shape.count(_PROBE_TOKENS) == 1:
                axes[name] = output.shape.index(_PROBE_TOKENS)

        with ExitStack() as hooks, torch.inference_mode(), step.over([Span(0, _PROBE_TOKENS, [0])]):
            for name in set(map(_owner, self.by_name)):
                module = self._model.get_submodule(name)
                if not any(module.children()):
                    hooks.enter_context(module.register_forward_hook(partial(listen, name)))
            self._model(torch.arange(_PROBE_TOKENS, device=step.kernels.device)[None], use_cache=False)
        return axes


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _take_rows(
    twin: nn.Module, rows: tuple[slice, ...], _: nn.Module, args: Any, kwargs: Any, output: Tensor
) -> None:
    output[rows] = twin.forward(*args, **kwargs)[rows]
