"""Finds the steering sites of a transformers model, and attaches hooks to them.

Architectures name their modules in many ways, and some norm a module's output before they add it. So the
model is run once, and a layer's attention and FFN are taken to be the two modules whose outputs it added to
its input.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from app.errors import LoadError
from app.kernels.interface import Span
from app.models.steering import Hook, Hooks
from app.models.transformers.layers import ForwardContext
from app.sources.steering_files import Site


def attach_hooks(model: Any, context: ForwardContext, hooks: Hooks) -> None:
    """Register each hook on the module of its site, or raise a `LoadError` if the model has no such site."""
    sites = _trace_sites(model, context)
    for (layer, site), hook in hooks.items():
        if (layer, site) not in sites:
            remedy = " A GGUF control vector needs no such site." if (layer, "residual") in sites else ""
            raise LoadError(
                f"Cannot steer the architecture '{model.config.model_type}' at the site `{site}`: "
                f"no module's output is that of layer {layer}.{remedy}"
            )
        sites[layer, site].register_forward_hook(partial(_run_hook, hook, context))


def _run_hook(hook: Hook, context: ForwardContext, module: nn.Module, inputs: Any, output: Any) -> Any:
    if not context.batch.is_steered:
        return None
    k, y = context.kernels, _first(output)
    rows = k.from_torch(y.flatten(0, -2).contiguous())
    hook(rows, context.batch.metadata)
    edited = k.to_torch(rows).view(y.shape)
    return (edited, *output[1:]) if isinstance(output, tuple) else edited


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _trace_sites(model: Any, context: ForwardContext) -> dict[tuple[int, Site], nn.Module]:
    """Return the module whose output is each layer's site, for those that have one."""
    config = model.config.get_text_config()
    lists = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    layers = list(next((each for each in lists if len(each) == config.num_hidden_layers), ()))
    inputs: dict[nn.Module, Tensor] = {}
    outputs = defaultdict[nn.Module, list[Tensor]](list)  # in the order of their calls

    def record_input(module: nn.Module, args: Any, options: Any) -> None:
        inputs[module] = (args[0] if args else options["hidden_states"]).float().flatten().clone()

    def record_output(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(y := _first(output), Tensor) and y.shape[-1] == config.hidden_size:
            outputs[module].append(y.float().flatten().clone())

    with ExitStack() as stack, torch.inference_mode(), context.set_batch([Span(0, 2, [0])]):
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(record_input, with_kwargs=True))
            for module in (layer, *layer.children()):
                stack.enter_context(module.register_forward_hook(record_output))
        model(torch.tensor([[1, 2]], device=context.kernels.device), use_cache=False)

    once = {module: calls[0] for module, calls in outputs.items() if len(calls) == 1}
    sites: dict[tuple[int, Site], nn.Module] = {}
    for index, layer in enumerate(layers):
        if layer not in once:
            continue
        sites[index, "residual"] = layer
        x, y, own = inputs[layer], once[layer], set(layer.children())
        children = [module for module in once if module in own and once[module].shape == y.shape]
        errors = {(a, b): _misfit(y - x, once[a] + once[b]) for a, b in combinations(children, 2)}
        if errors and min(errors.values()) <= context.kernels.eps**0.5 * y.norm():
            sites[index, "attention"], sites[index, "ffn"] = min(errors, key=errors.__getitem__)
    return sites


def _misfit(change: Tensor, added: Tensor) -> float:
    """Return how far `change` is from a multiple of `added`. Some models scale what they add."""
    return float((change - added * (change @ added) / (added @ added).clamp(min=1e-30)).norm())
