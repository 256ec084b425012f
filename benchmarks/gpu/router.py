"""The router's compiled classifier against its eager one, and against transformers in float32."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from app.config import RouterConfig
from app.encoders.classifier import Classifier
from app.messages import ClassifyRequest, Target
from benchmarks.gpu.results import Figure, Outputs, Result, agreement, contrast, runs_on
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.timing import rates
from benchmarks.gpu.weights import Encoder

BUCKETS = [32, 128]  # fewer than the default, as each takes a compile
LABELS = 32  # a relative error over only a few logits is a matter of luck


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    runtime = "compiled" if setting.on_gpu else "onnx"
    if runtime == "onnx":
        setting = replace(setting, dtype=torch.float32)  # the only type that it takes
    model = Encoder.save(folder, AutoModelForSequenceClassification, fields | {"num_labels": LABELS}, setting)
    fast, eager = _load(model, runtime), _load(model, "eager")
    yield runs_on("router", fast.info.runtime, runtime, fast.info.warnings)

    # Every bucket, full and padded, and then requests of several texts.
    requests = [[model.text(tokens)] for bucket in BUCKETS for tokens in (bucket, bucket // 2 + 1)]
    requests += [model.texts(count, BUCKETS[-1]) for count in (3, setting.work.sequences + 1)]
    ours, expected = _logits(fast, requests), _reference(model, requests)
    yield agreement(f"router: {runtime} against eager", ours, _logits(eager, requests), setting.dtype)
    yield agreement(f"router: {runtime} against transformers", ours, expected, setting.dtype)
    yield contrast("one text's logits against another's", expected[1:], expected[:-1], setting.dtype)

    def draw() -> list[list[str]]:
        return [[model.text(BUCKETS[0])] for _ in range(setting.work.sequences)]

    medians = {}
    for name, router in {runtime: fast, "eager": eager}.items():
        speeds = rates(setting.work.sequences, partial(_classify, router), draw, setting)
        yield (
            figure := Figure(
                f"router: {name}, one text of {BUCKETS[0]} tokens at a time, texts/s",
                speeds,
                column=f"Single texts/s, {name}",
            )
        )
        medians[name] = figure.median
    yield Figure(f"router: {runtime} over eager", [medians[runtime] / medians["eager"]], target=2)


def _load(model: Encoder, runtime: str) -> Classifier:
    config = RouterConfig(
        source=str(model.folder), runtime=runtime, buckets=BUCKETS, **model.setting.placement
    )
    return Classifier("router", config, model.folder, model.setting.threads)


def _classify(router: Classifier, requests: list[list[str]]) -> list[Outputs]:
    return [router.classify(ClassifyRequest(Target("router"), texts)).probs for texts in requests]


def _logits(router: Classifier, requests: list[list[str]]) -> Outputs:
    """No answer is read before the last call, so one that a later call overwrites is caught."""
    return _centred(np.log(np.concatenate(_classify(router, requests))))


@torch.inference_mode()
def _reference(model: Encoder, requests: list[list[str]]) -> Outputs:
    device, texts = model.setting.device, [text for request in requests for text in request]
    network = AutoModelForSequenceClassification.from_pretrained(model.folder, dtype=torch.float32).to(device)
    inputs = AutoTokenizer.from_pretrained(model.folder)(texts, padding=True, return_tensors="pt")
    return _centred(network(**inputs.to(device)).logits.cpu().numpy())


def _centred(logits: Outputs) -> Outputs:
    """Probabilities tell the logits only up to a constant."""
    return logits - logits.mean(axis=1, keepdims=True)
