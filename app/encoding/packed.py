"""Running a BERT-family encoder without padding: the texts lie end to end in one row.

Attention is the only layer that looks across tokens, so it alone needs to know where each text ends.
"""

from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from app.encoding.checkpoints import first_position
from app.encoding.encoder import Encoder
from app.encoding.passes import Ids, Rows, Vectors
from app.encoding.prompts import Readout
from app.encoding.sentence_encoder import SentenceEncoder

FAMILY = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
ATTENTION = "roundhouse_packed"


def switch_to_packed(encoder: SentenceEncoder) -> bool:
    """Make the encoder ready for `run_packed` if that gives its padded vectors. Otherwise leave it be."""
    probes = encoder.probes()
    expected = encoder.run_padded(probes)
    return try_packing(encoder, lambda: encoder.agree(run_packed(encoder, probes), expected))


def try_packing(encoder: Encoder, is_exact: Callable[[], bool]) -> bool:
    """Switch the attention to take `packed_inputs`, and switch it back unless `is_exact` holds then."""
    transformer = encoder.transformer
    if transformer.config.model_type not in FAMILY:
        return False
    original = transformer.config._attn_implementation
    AttentionInterface.register(ATTENTION, _attend_within_texts)
    transformer.set_attn_implementation(ATTENTION)
    try:
        exact = is_exact()
    except Exception:  # such as a module after the transformer that insists on a padding mask
        exact = False
    if not exact:
        transformer.set_attn_implementation(original)
    return exact


@torch.inference_mode()
def run_packed(encoder: SentenceEncoder, rows: Rows, readout: Readout | None = None) -> Vectors:
    hidden = encoder.transformer(**packed_inputs(encoder, rows)).last_hidden_state  # [1, tokens, dim]
    bounds = encoder.tensor(np.cumsum([0, *map(len, rows)]))
    return encoder.pool({"token_embeddings": hidden, "cu_seq_lens_q": bounds}, readout).float().cpu().numpy()


def packed_inputs(encoder: Encoder, rows: Rows) -> dict[str, Any]:
    first = first_position(encoder.transformer)
    return {
        "input_ids": encoder.tensor(np.concatenate(rows))[None],
        "position_ids": encoder.tensor(np.concatenate([_positions(row, first) for row in rows]))[None],
        "text_runs": [(len(list(run)), length) for length, run in groupby(map(len, rows))],
    }


def keep_first_tokens(layers: torch.nn.Module, args: object, inputs: dict[str, Any], output: Any) -> None:
    """A forward hook that gives a classification head each text's first token, as [texts, 1, dim]."""
    if "text_runs" in inputs:
        lengths = [length for texts, length in inputs["text_runs"] for _ in range(texts)]
        output.last_hidden_state = output.last_hidden_state[0, [0, *accumulate(lengths[:-1])]].unsqueeze(1)


def _positions(row: list[int], first: int) -> Ids:
    if first == 0:
        return np.arange(len(row))
    counted = np.array(row) != first - 1  # RoBERTa skips a padding token even inside a text
    return np.where(counted, counted.cumsum() + first - 1, first - 1)


def _attend_within_texts(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head_dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    text_runs: list[tuple[int, int]],  # (texts, length): neighbours of one length attend as one batch
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    sizes = [texts * length for texts, length in text_runs]
    by_run = (states[0].transpose(0, 1).split(sizes) for states in (query, key, value))
    outputs = []
    for run, *parts in zip(text_runs, *by_run, strict=True):
        q, k, v = (
            part.unflatten(0, run).transpose(1, 2) for part in parts
        )  # [texts, heads, length, head_dim]
        outputs.append(scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None  # [1, tokens, heads, head_dim]
