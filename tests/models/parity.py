"""Compares a decoder's logits with those of transformers and PEFT."""

import json
from itertools import pairwise
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from app.kernels.interface import NO_STATE, Span
from app.lora.loading import load_adapter
from app.models.interface import LoadOptions, ModelInput
from app.models.registry import load_decoder

TOKENS = torch.randint(300, (45,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, kernels, quantization=None, **options):
    decoder = load_decoder(folder, kernels, LoadOptions(quantization, **options))
    decoder.allocate_kv_cache(max_model_len=64, num_blocks=32, num_states=8)
    return decoder


def expected(base, adapter, tokens=TOKENS, vocab_size=None):
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def run_together(decoder, loras, texts, cuts=(0, 20, 44, 45), steering=None):
    """The logits of each text of 45 tokens, from one batch: two prefill chunks, then a decode step."""
    pieces = []
    for start, end in pairwise(cuts):
        spans = [
            Span(
                start,
                end - start,
                range(3 * i, 3 * i + 3),
                lora,
                (),
                [i if p else NO_STATE for p in range(start, end + 1)],
                steering[i] if steering else (),
            )
            for i, lora in enumerate(loras)
        ]
        tokens = [token for text in texts for token in text[start:end]]
        logits = decoder.forward(ModelInput(tokens, spans, list(range(len(tokens)))))
        pieces.append(torch.from_numpy(logits).unflatten(0, (len(loras), -1)))
    return torch.cat(pieces, dim=1)


def assert_parity(base, adapters, kernels, quantization=None):
    """The base and all adapters in one batch."""
    decoder = load(base, kernels, quantization)
    loras = [None, *(load_adapter(folder, decoder).lora for folder in adapters)]
    ours = run_together(decoder, loras, [TOKENS] * len(loras))
    for logits, adapter in zip(ours, [None, *adapters], strict=True):
        torch.testing.assert_close(logits, expected(base, adapter), atol=5e-4, rtol=1e-4)
    assert all((logits - ours[0]).abs().max() > 0.1 for logits in ours[1:])
    return decoder


def edit_json(path: Path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
