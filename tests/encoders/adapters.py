"""Small random adapters and heads for encoders, and asking for them as a replica does."""

import asyncio
import json
from dataclasses import replace

import joblib
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Transformer
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
)

from app.messages import AdapterFiles, Target
from app.sources.adapter_files import adapter_digest
from tests.checkpoints import save_decoder

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)


def perturb(model, seed=0):
    """Change all that an adapter trains, strongly enough to show."""
    torch.manual_seed(seed)
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def save_peft(folder, base, labels=None, seed=0, **options):
    """Save a `SEQ_CLS` adapter or, without `labels`, a `FEATURE_EXTRACTION` one. Returns PEFT's model."""
    if labels:
        model = AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=labels, ignore_mismatched_sizes=True
        )
    else:
        model = AutoModel.from_pretrained(base)
    usual = {
        "r": 4,
        "target_modules": "all-linear",
        "task_type": "SEQ_CLS" if labels else "FEATURE_EXTRACTION",
    }
    adapted = perturb(get_peft_model(model, LoraConfig(**usual | options)), seed)
    adapted.save_pretrained(folder)
    return adapted


def save_setfit(folder, base, head, **config):
    """Save a fitted scikit-learn head with its encoder, in SetFit's layout."""
    SentenceTransformer(str(base), device="cpu").save(str(folder), create_model_card=False)
    joblib.dump(head, folder / "model_head.pkl")
    (folder / "config_setfit.json").write_text(json.dumps(config))
    return folder


def save_language_reranker(folder, base):
    """Save a Qwen3 in `base`, and in `folder` a cross-encoder that prompts it. Returns the latter."""
    (save_decoder(base, "qwen3") / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"chat_template": {"add_generation_prompt": True}}
    modules = [
        Transformer(str(base), transformer_task="text-generation", processing_kwargs=settings),
        LogitScore(7, 9),
    ]
    oracle = CrossEncoder(modules=modules, device="cpu", prompts={"it": "Judge."}, default_prompt_name="it")
    oracle.save(str(folder), create_model_card=False)
    return oracle


def save_masked_lm(folder, tokenizer_source):
    """Save a random BERT that `pooling: splade` takes."""
    torch.manual_seed(0)
    config = BertConfig(hidden_size=24, intermediate_size=40, num_hidden_layers=1, num_attention_heads=2)
    model = BertForMaskedLM(config)
    model.cls.predictions.decoder.bias.data[100:] = -9  # so that few tokens get a weight
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_source).save_pretrained(folder)
    return folder


def target_of(model, folder, **options):
    return Target(
        folder.name, None, AdapterFiles(model._name, str(folder), None, adapter_digest(folder), **options)
    )


def serve(model, *asked):
    """Answer (adapter's folder or None, request) pairs in one batch."""
    requests = [
        replace(request, target=target_of(model, folder) if folder else Target(model._name))
        for folder, request in asked
    ]
    adapters = asyncio.run(model.load_adapters([request.target.adapter for request in requests]))
    return model.encode(requests, adapters)
