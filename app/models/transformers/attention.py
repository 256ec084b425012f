"""Finding out what attention each layer of a model asks for, by running it once and listening.

Configs spell windows and scales in many ways, but all reach the attention interface in the same one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from app.kernels.interface import Attention, Span
from app.models.transformers.layers import Step
from app.models.transformers.loading import Inexact

_SURVEY = "roundhouse_survey"


@dataclass(frozen=True)
class _Mask:
    """In place of a mask, the rule that it would be made from: (batch, head, query, key) to visible."""

    rule: Callable[..., Tensor]

    def window(self, positions: int) -> int | None:
        """Tried at the start, middle and end of the whole context, which no short text would reach."""
        keys, zero = torch.arange(positions), torch.tensor(0)
        queries = keys[[0, positions // 2, -2, -1], None]
        visible = self.rule(zero, zero, queries, keys)
        window = int(visible[-1].sum())
        if (visible != ((keys <= queries) & (keys > queries - window))).any():
            raise Inexact("its attention is neither causal nor a causal sliding window")
        return window if window < positions else None


@dataclass
class _Survey:
    positions: int
    layers: list[Attention] = field(default_factory=list)


def survey_attention(model: Any, step: Step, positions: int) -> list[Attention]:
    """One for each call of attention in a step, in order."""
    survey, tokens = _Survey(positions), torch.tensor([[0, 1]], device=step.kernels.device)
    model.set_attn_implementation(_SURVEY)
    with torch.inference_mode(), step.over([Span(0, 2, [0])]):
        model(tokens, use_cache=False, survey=survey)
    if not survey.layers:
        raise Inexact("its attention bypasses transformers' attention interface")
    return survey.layers


def _listen(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    survey: _Survey,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise Inexact("it has attention sinks")
    if not isinstance(attention_mask, _Mask):
        raise Inexact("it makes its own attention mask")
    if value.shape != key.shape:
        raise Inexact("its keys and values differ in size")
    _, heads, _, head_dim = query.shape
    window = attention_mask.window(survey.positions)
    survey.layers.append(
        Attention(heads, key.shape[1], head_dim, window=window, scale=scaling, softcap=softcap)
    )
    return torch.zeros_like(query).transpose(1, 2).contiguous(), None


AttentionInterface.register(_SURVEY, _listen)
AttentionMaskInterface.register(_SURVEY, lambda mask_function, **_: _Mask(mask_function))
