"""Lets an adapter replace the parameters that stay in torch: norms, their biases, position embeddings.

Such a module is run a second time with the adapter's parameters, and the adapter's rows come from that run.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from app.kernels.interface import Span
from app.models.layers.batch import ForwardBatch
from app.models.transformers.layers import ForwardContext

_PROBE_TOKENS = 13  # unlike any number of heads or features, so that the axis of the tokens stands out


class TorchParameters:
    """The parameters of a transformers model that our kernels do not hold.

    Those in `shared` cannot be replaced, because their module's output has no axis of tokens to select from.
    """

    def __init__(self, model: Any, context: ForwardContext) -> None:
        self._model = model
        self.by_name: dict[str, Tensor] = {name: p.data for name, p in model.named_parameters() if p.numel()}
        self._token_axes = self._find_token_axes(context)
        self.shared = frozenset(name for name in self.by_name if _module_name(name) not in self._token_axes)

    @contextmanager
    def with_adapters(self, batch: ForwardBatch) -> Iterator[None]:
        """Hook the modules that the batch's adapters change. Hooks are slow, so they last for one step."""
        with ExitStack() as hooks:
            for lora, rows in batch.corrections:
                for name in set(map(_module_name, lora.parameters)):
                    module = self._model.get_submodule(name)
                    adapted = copy.copy(module)
                    adapted._parameters = {
                        key: lora.parameters.get(f"{name}.{key}", base)
                        for key, base in module._parameters.items()
                    }
                    hook = partial(_take_rows, adapted, (slice(None),) * self._token_axes[name] + (rows,))
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _find_token_axes(self, context: ForwardContext) -> dict[str, int]:
        """Return, for each leaf module whose output is one tensor, the axis of that tensor's tokens."""
        axes = {}

        def record_axis(name: str, module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.shape.count(_PROBE_TOKENS) == 1:
                axes[name] = output.shape.index(_PROBE_TOKENS)

        with ExitStack() as hooks, torch.inference_mode(), context.set_batch([Span(0, _PROBE_TOKENS, [0])]):
            for name in set(map(_module_name, self.by_name)):
                module = self._model.get_submodule(name)
                if not any(module.children()):
                    hooks.enter_context(module.register_forward_hook(partial(record_axis, name)))
            self._model(torch.arange(_PROBE_TOKENS, device=context.kernels.device)[None], use_cache=False)
        return axes


def _module_name(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _take_rows(
    adapted: nn.Module, rows: tuple[slice, ...], _: nn.Module, args: Any, kwargs: Any, output: Tensor
) -> None:
    output[rows] = adapted.forward(*args, **kwargs)[rows]
