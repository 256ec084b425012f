"""Loads an embedder's or a reranker's model with torch, and moves it to ONNX Runtime where it can."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from app.config import EmbedderConfig, RerankerConfig
from app.encoders.micro_batches import FloatArray
from app.encoders.model_cache import can_use_onnx
from app.encoders.models.checkpoint import copy_mapped_weights, pick_encoder_dtype
from app.encoders.models.cross_encoder import TEST_QUERY, PairEncoder
from app.encoders.models.embedding import CustomEmbeddingModel, PretrainedEmbeddingModel
from app.encoders.models.exported import embed_on_onnx, padded_pairs, padded_sequences, score_on_onnx
from app.encoders.models.files import describe_error, model_files
from app.encoders.models.loaded import EmbedderModel, RerankerModel
from app.encoders.models.quantized import quantize_linear_layers
from app.encoders.models.sentence_encoder import TEST_TEXTS
from app.encoders.models.tokenizer import PairTokenizer
from app.encoders.onnx_graph import Inputs, OnnxGraph, load_graph
from app.errors import LoadError
from app.kernels.devices import pick_device
from app.messages import ModelInfo
from app.quantization.formats import dtype_name
from app.sources import fingerprint

ModelT = TypeVar("ModelT", EmbedderModel, RerankerModel)
# An export is checked on a mixed batch, on a single short text and on a long one.
_EXPORT_TEXTS = [TEST_TEXTS, TEST_TEXTS[:1], [TEST_TEXTS[-1] * 8, TEST_TEXTS[1]]]
_MAX_ONNX_LENGTH = 512  # the exported attention keeps a score for each pair of tokens


def load_embedder(config: EmbedderConfig, folder: Path, threads: int) -> EmbedderModel:
    device = pick_device(config)
    dtype = pick_encoder_dtype(config, device, folder)
    model = (CustomEmbeddingModel if config.factory else PretrainedEmbeddingModel)(
        config, folder, device, dtype
    )
    tokenizers = {
        prompt: model.tokenizer.with_settings(
            min(prompt.max_length or model.max_length, model.max_length), prompt.text
        )
        for prompt in model.prompts.values()
    }
    default = model.prompts[None]
    batches = [
        [item.ids for item in tokenizers[default].encode(texts, truncate=True)] for texts in _EXPORT_TEXTS
    ]
    info = ModelInfo(
        fingerprint=model.fingerprint,
        device=device.type,
        dtype=dtype_name(dtype),
        runtime=model.runtime,
        max_length=model.max_length,
        warnings=model.warnings,
        dim=model.run(batches[1], default.pooling).shape[1],
        pooling=model.pooling,
    )
    loaded = EmbedderModel(info, model.prompts, tokenizers, model.run)
    has_one_pooling = len({prompt.pooling for prompt in model.prompts.values()}) == 1
    if not (_should_export(config, info, has_one_pooling) and isinstance(model, PretrainedEmbeddingModel)):
        return loaded

    encoder = model.encoder
    checks = [
        (padded_sequences(batch, encoder.pad_id), model.run(batch, default.pooling)) for batch in batches
    ]
    return _export(loaded, encoder, checks, threads, embed_on_onnx)


def load_reranker(config: RerankerConfig, folder: Path, threads: int) -> RerankerModel:
    device = pick_device(config)
    dtype = pick_encoder_dtype(config, device, folder)
    encoder = PairEncoder.load(folder, device, dtype, config.trust_remote_code)
    copy_mapped_weights(encoder)
    quantize_linear_layers(encoder.transformer, config, device)
    max_length = encoder.resolve_max_length(config.max_length)
    settings = dtype_name(dtype), max_length, config.quantization, encoder.head_pad_id, encoder.is_unbatched
    info = ModelInfo(
        fingerprint=fingerprint(model_files(folder), *settings),
        device=device.type,
        dtype=dtype_name(dtype),
        runtime="packed" if encoder.packed else "unbatched" if encoder.is_unbatched else "padded",
        max_length=max_length,
        warnings=encoder.warnings,
    )
    loaded = RerankerModel(info, PairTokenizer(encoder.tokenizer, max_length, encoder.prompt), encoder.score)
    if not _should_export(config, info):
        return loaded

    batches = [loaded.tokenizer.encode(TEST_QUERY, texts, truncate=True) for texts in _EXPORT_TEXTS]
    checks = [(padded_pairs(batch, encoder.pad_id), encoder.score(batch)) for batch in batches]
    return _export(loaded, encoder, checks, threads, score_on_onnx)


def _should_export(
    config: EmbedderConfig | RerankerConfig, info: ModelInfo, has_one_pooling: bool = True
) -> bool:
    is_possible = can_use_onnx(config) and has_one_pooling and info.runtime != "unbatched"
    if config.runtime == "onnx" and not is_possible:
        raise LoadError(
            "`runtime: onnx` needs a CPU, float32, and a model without `quantization`, code of its own, "
            "prompts that change its pooling, or outputs that depend on padding."
        )
    return is_possible and (
        config.runtime == "onnx" or (info.runtime == "packed" and info.max_length <= _MAX_ONNX_LENGTH)
    )


def _export(
    model: ModelT,
    encoder: Any,
    checks: list[tuple[Inputs, FloatArray]],
    threads: int,
    run_on_onnx: Callable[..., FloatArray],
) -> ModelT:
    """Return the model on ONNX Runtime if that gives the checks' outputs, or else as it is with a warning."""

    def verify(graph: OnnxGraph) -> None:
        for inputs, expected in checks:
            np.testing.assert_allclose(
                graph.run(inputs), expected, atol=1e-4 * max(1, np.abs(expected).max())
            )

    info: ModelInfo = model.info
    attention = encoder.transformer.config._attn_implementation
    try:
        if info.runtime == "packed":
            encoder.transformer.set_attn_implementation("eager")
        key = fingerprint([], info.fingerprint, type(encoder).__name__)
        graph = load_graph(encoder, key, checks[0][0], threads, verify)
    except Exception as error:
        encoder.transformer.set_attn_implementation(attention)
        warning = f"Running on torch, because the ONNX model failed: {describe_error(error)}"
        return replace(model, info=replace(info, warnings=(*info.warnings, warning)))
    return replace(model, info=replace(info, runtime="onnx"), run=partial(run_on_onnx, graph, encoder.pad_id))
