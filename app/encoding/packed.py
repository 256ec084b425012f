"""Running a BERT-family encoder without padding: the texts lie end to end in one row.

Attention is the only layer that looks across tokens, so it alone needs to know where each text ends.
"""

from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from app.encoding.checkpoints import first_position
from app.encoding.passes import Ids, Rows, Vectors
from app.encoding.sentence_encoder import SentenceEncoder

FAMILY = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
ATTENTION = "roundhouse_packed"


def switch_to_packed(encoder: SentenceEncoder) -> bool:
    """Make the encoder ready for `run_packed` if that gives its padded vectors. Otherwise leave it be."""
    transformer = encoder.transformer
    if transformer.config.model_type not in FAMILY:
        return False
    probes = encoder.probes()
    expected = encoder.run_padded(probes)
    original = transformer.config._attn_implementation
    AttentionInterface.register(ATTENTION, _attend_within_texts)
    transformer.set_attn_implementation(ATTENTION)
    try:
        exact = encoder.agree(run_packed(encoder, probes), expected)
    except Exception:  # such as a module after the transformer that insists on a padding mask
        exact = False
    if not exact:
        transformer.set_attn_implementation(original)
    return exact


@torch.inference_mode()
def run_packed(encoder: SentenceEncoder, rows: Rows) -> Vectors:
    transformer = encoder.transformer
    lengths = [len(row) for row in rows]
    ids = np.concatenate(rows)
    positions = np.concatenate([_positions(row, first_position(transformer)) for row in rows])
    hidden = transformer(
        input_ids=torch.from_numpy(ids)[None].to(transformer.device),
        position_ids=torch.from_numpy(positions)[None].to(transformer.device),
        text_runs=[(len(list(run)), length) for length, run in groupby(lengths)],
    ).last_hidden_state  # [1, tokens, dim]
    bounds = torch.tensor([0, *accumulate(lengths)], device=transformer.device)
    return encoder.pool({"token_embeddings": hidden, "cu_seq_lens_q": bounds}).float().cpu().numpy()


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
