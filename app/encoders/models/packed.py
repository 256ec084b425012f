"""Running a BERT-family encoder without padding: the texts lie end to end in one row.

Attention is the only layer that looks across tokens, so it alone needs to know where each text ends.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from app.encoders.models.checkpoints import describe, first_position
from app.encoders.models.encoder import Encoder
from app.encoders.models.packed_attention import Pack, attend_within_texts
from app.encoders.models.prompts import Readout
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.passes import Ids, Rows, Vectors

FAMILY = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
ATTENTION = "roundhouse_packed"


def switch_to_packed(encoder: SentenceEncoder) -> bool:
    """Make the encoder ready for `run_packed` if that gives its padded vectors. Otherwise leave it be."""
    probes = encoder.probes()
    expected = encoder.run_padded(probes)
    return try_packing(encoder, lambda: encoder.agree(run_packed(encoder, probes), expected))


def try_packing(encoder: Encoder, is_exact: Callable[[], bool]) -> bool:
    """Switch the attention to take `packed_inputs`, and switch it back with a warning unless `is_exact`."""
    transformer = encoder.transformer
    if transformer.config.model_type not in FAMILY:
        return False
    original = transformer.config._attn_implementation
    AttentionInterface.register(ATTENTION, attend_within_texts)
    transformer.set_attn_implementation(ATTENTION)
    try:
        if is_exact():
            return True
        reason = "its results differ from the padded model's"
    except Exception as error:  # such as a card with no FlashAttention, or a module that insists on a mask
        reason = describe(error)
    transformer.set_attn_implementation(original)
    encoder.warnings += (f"Running with padding, because the model failed without it: {reason}",)
    return False


@torch.inference_mode()
def run_packed(encoder: SentenceEncoder, rows: Rows, readout: Readout | None = None) -> Vectors:
    return pool_packed(encoder, rows, readout).cpu().numpy()


def pool_packed(encoder: SentenceEncoder, rows: Rows, readout: Readout | None = None) -> torch.Tensor:
    inputs = packed_inputs(encoder, rows)
    # Pooling would work out each token's text by itself, and wait for the device to do so.
    owners = encoder.tensor(np.repeat(np.arange(len(rows)), inputs["pack"].lengths))[None]
    hidden = encoder.transformer(**inputs).last_hidden_state  # [1, tokens, dim]
    features = {"token_embeddings": hidden, "cu_seq_lens_q": inputs["pack"].bounds, "seq_idx": owners}
    return encoder.pool(features, readout)


def packed_inputs(encoder: Encoder, rows: Rows) -> dict[str, Any]:
    first, lengths = first_position(encoder.transformer), list(map(len, rows))
    return {
        "input_ids": encoder.tensor(np.concatenate(rows))[None],
        "position_ids": encoder.tensor(np.concatenate([_positions(row, first) for row in rows]))[None],
        "pack": Pack(lengths, encoder.tensor(np.cumsum([0, *lengths])).int()),
    }


def keep_first_tokens(layers: torch.nn.Module, args: object, inputs: dict[str, Any], output: Any) -> None:
    """A forward hook that gives a classification head each text's first token, as [texts, 1, dim]."""
    if "pack" in inputs:
        output.last_hidden_state = output.last_hidden_state[0, inputs["pack"].bounds[:-1]].unsqueeze(1)


def _positions(row: list[int], first: int) -> Ids:
    if first == 0:
        return np.arange(len(row))
    counted = np.array(row) != first - 1  # RoBERTa skips a padding token even inside a text
    return np.where(counted, counted.cumsum() + first - 1, first - 1)
