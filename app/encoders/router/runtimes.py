"""Chooses a router's runtime, and checks it against the eager model."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from app.config import RouterConfig
from app.encoders.micro_batches import token_budget
from app.encoders.models.checkpoint import copy_mapped_weights
from app.encoders.models.dtypes import pick_encoder_dtype
from app.encoders.models.encoder import Encoder
from app.encoders.router.compiled_runner import CompiledRunner, capture_shapes
from app.encoders.router.eager_runner import EagerRunner
from app.encoders.router.heads import TrainedHead
from app.encoders.router.inputs import RouterBatch
from app.encoders.router.loading import load_router_model
from app.encoders.router.onnx_graph import OnnxGraph, load_graph
from app.encoders.router.parity import ParityCheck, checks_for_buckets, checks_for_shapes
from app.encoders.router.runners import ClassifierModel, OnnxRunner
from app.errors import LoadError
from app.kernels.devices import pick_device
from app.messages import ModelInfo
from app.quantization.formats import dtype_name
from app.sources import fingerprint
from app.sources.encoder_adapters import encoder_folder


def load_classifier(name: str, config: RouterConfig, folder: Path, threads: int) -> ClassifierModel:
    """Load a router on ONNX Runtime, as CUDA graphs or eagerly. The last is the others' fallback."""
    device = pick_device(config)
    dtype = pick_encoder_dtype(config, device, encoder_folder(folder))
    runtime = _pick_runtime(config, device, dtype)
    parts = load_router_model(config, folder, device, dtype)
    eager, tokenizer = parts.eager, parts.tokenizer
    if isinstance(eager.module, Encoder) and eager.module.is_unbatched:
        runtime = "eager"  # its shapes depend on its inputs' values, which no graph can follow
    buckets = sorted({min(bucket, tokenizer.max_length) for bucket in config.buckets})

    unbatched, batched = checks_for_buckets(eager.run, tokenizer, buckets, dtype)
    if config.factory and (logits := unbatched[0].expected.size) != len(config.labels):
        raise LoadError(f"The module gives {logits} logits, and `labels` names {len(config.labels)}.")
    info = ModelInfo(
        fingerprint=fingerprint([], eager.fingerprint, parts.head_key, buckets[-1]),
        device=device.type,
        dtype=dtype_name(dtype),
        runtime=runtime,
        max_length=buckets[-1],
        labels=parts.head.labels,
        uses_history=tokenizer.spec.uses_history,
        features=len(tokenizer.spec.default_features),
        min_confidence=parts.min_confidence,
        warnings=parts.warnings,
    )
    head = parts.head.for_serving() if isinstance(parts.head, TrainedHead) else parts.head
    model = ClassifierModel(info, tokenizer, head, buckets, token_budget(device.type), eager.run)

    if runtime == "onnx":
        checks = unbatched if config.factory else [batched, *unbatched]
        model = _export(name, model, eager, threads, checks, is_custom=bool(config.factory))
    if model.info.runtime != "onnx":
        copy_mapped_weights(eager)
    if config.factory and not batched.passes(model.run):
        model = replace(model, token_budget=0)  # so that the module gets one input at a time
    # This comes last, because the shapes to capture depend on the token budget.
    return _compile(name, model, eager, dtype) if runtime == "compiled" else model


def _export(
    name: str,
    model: ClassifierModel,
    eager: EagerRunner,
    threads: int,
    checks: list[ParityCheck],
    is_custom: bool,
) -> ClassifierModel:
    def verify(graph: OnnxGraph) -> None:
        for check in checks:
            check.verify(OnnxRunner(graph))

    key = fingerprint([], eager.fingerprint, type(eager.module).__name__)
    try:
        if is_custom:
            _check_traceable(eager, checks[0].batch)
        graph = load_graph(eager, key, checks[0].batch._asdict(), threads, verify)
    except Exception as error:
        return model.running_eagerly(name, eager.run, "the ONNX model failed", error)
    return replace(model, run=OnnxRunner(graph))


def _check_traceable(eager: EagerRunner, batch: RouterBatch) -> None:
    """Raise if a module's Python code reads a tensor's value. A trace would keep the value that it saw."""
    module = deepcopy(eager)  # it may keep the tensors that it is given
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
        try:
            module(*(mode.from_tensor(torch.from_numpy(array)) for array in batch))
        except DataDependentOutputException as error:
            raise ValueError("the module's Python code reads a tensor's value, as an `if` does") from error


def _compile(name: str, model: ClassifierModel, eager: EagerRunner, dtype: torch.dtype) -> ClassifierModel:
    shapes = capture_shapes({bucket: model.max_batch_size(bucket) for bucket in model.buckets})
    checks = checks_for_shapes(eager.run, model.tokenizer, shapes, dtype)
    try:
        return replace(model, run=CompiledRunner(eager, checks), fallback=eager.run)
    except Exception as error:
        return model.running_eagerly(name, eager.run, "the compiled model failed", error)


def _pick_runtime(config: RouterConfig, device: torch.device, dtype: torch.dtype) -> str:
    if config.runtime == "compiled" and device.type != "cuda":
        raise LoadError(f"`runtime: compiled` needs `device: cuda`, not {device.type}.")
    supports_onnx = device.type == "cpu" and dtype == torch.float32
    if config.runtime == "onnx" and not supports_onnx:
        raise LoadError(
            f"`runtime: onnx` needs `device: cpu` and float32, not {device.type} and {dtype_name(dtype)}."
        )
    if config.quantization and config.runtime not in ("auto", "eager"):
        raise LoadError(
            f"`quantization: int8` runs on our own kernels, so not with `runtime: {config.runtime}`."
        )
    if config.quantization:
        return "eager"
    if config.runtime != "auto":
        return config.runtime
    return "compiled" if device.type == "cuda" else "onnx" if supports_onnx else "eager"
