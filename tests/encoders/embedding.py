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


def load(folder, **options):
    config = EmbedderConfig(source=str(folder), device="cpu", **{"runtime": "eager"} | options)
    return Embedder("embed", config, folder, threads=1)


def ask(inputs, **options):
    return EmbedRequest(Target("embed"), inputs, **options)


def embed(embedder, inputs, **options):
    [outcome] = embedder.encode([ask(inputs, **options)])
    return outcome
