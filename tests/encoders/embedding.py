"""Loading an embedder and asking it."""

from app.config import EmbedderConfig
from app.encoders.embedder import Embedder
from app.messages import EmbedRequest, Target

TEXTS = [
    "A fairly long sentence about trains, turntables and the sheds that are built around them.",
    "",
    "red cat",
    "big dog",
    "火车 🚂 naïve [SEP] [PAD] [unused0] café",
    "word " * 90,
]
_DECODER = {"num_key_value_heads": 1, "head_dim": 12, "pad_token_id": 0}
_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
# The settings of a tiny model of each family that runs on our kernels.
FAMILIES = {
    "bert": {},
    "distilbert": {"hidden_dim": 40},
    "electra": {"embedding_size": 16},
    "roberta": {"pad_token_id": 0},
    "xlm-roberta": {"pad_token_id": 0},
    "mpnet": {},
    "modernbert": _TOKENS | {"local_attention": 8, "classifier_pooling": "mean"},
    "llama": _DECODER,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER | _WINDOWS | {"use_bidirectional_attention": True},
}


def load(folder, **options):
    config = EmbedderConfig(source=str(folder), device="cpu", **{"arithmetic": "exact"} | options)
    return Embedder("embed", config, folder, threads=1)


def ask(inputs, **options):
    return EmbedRequest(Target("embed"), inputs, **options)


def embed(embedder, inputs, **options):
    [outcome] = embedder.encode([ask(inputs, **options)])
    return outcome
