"""Loads an embedder or a reranker that runs in transformers or as a custom module, on padded batches."""

from pathlib import Path

import torch

from app.config import EmbedderConfig, RerankerConfig
from app.encoders.executor import ForwardExecutor
from app.encoders.logits import LogitHead
from app.encoders.micro_batches import FloatArray
from app.encoders.models.checkpoint import copy_mapped_weights
from app.encoders.models.cross_encoder import PairEncoder
from app.encoders.models.dtypes import pick_encoder_dtype
from app.encoders.models.embedding import CustomEmbeddingModel, PretrainedEmbeddingModel
from app.encoders.models.files import model_files
from app.encoders.models.quantized import quantize_linear_layers
from app.encoders.models.tokenizer import EncoderTokenizer, copy_backend
from app.encoders.runner import EncoderRow, PaddedRunner
from app.encoders.tasks import EmbeddingTask, PromptedTokenizer, ScoringTask, Task
from app.kernels.devices import pick_device
from app.messages import ModelInfo
from app.quantization.formats import dtype_name
from app.sources import fingerprint


def load_fallback(config: EmbedderConfig | RerankerConfig, folder: Path, threads: int) -> Task:
    device = pick_device(config)
    dtype = pick_encoder_dtype(config, device, folder)
    executor = ForwardExecutor(threads if device.type == "cpu" else 1)
    load = _load_embedder if isinstance(config, EmbedderConfig) else _load_reranker
    # A model loads on the thread that runs it, because CUDA's libraries initialise for each thread.
    return executor.submit(load, config, folder, device, dtype, executor).result()


def _load_embedder(
    config: EmbedderConfig, folder: Path, device: torch.device, dtype: torch.dtype, executor: ForwardExecutor
) -> Task:
    model = (CustomEmbeddingModel if config.factory else PretrainedEmbeddingModel)(
        config, folder, device, dtype
    )
    prompts = {
        name: PromptedTokenizer(
            prompt.text,
            model.tokenizer.with_settings(
                min(prompt.max_length or model.max_length, model.max_length), prompt.text
            ),
            prompt.pooling,
        )
        for name, prompt in model.prompts.items()
    }

    def run(rows: list[EncoderRow]) -> FloatArray:
        return model.run([row.ids for row in rows], rows[0].head)

    [sample] = prompts[None].tokenizer.encode(["a"], truncate=True)
    info = ModelInfo(
        fingerprint=model.fingerprint,
        device=device.type,
        dtype=dtype_name(dtype),
        runtime=model.runtime,
        max_length=model.max_length,
        warnings=model.warnings,
        dim=model.run([sample.ids], prompts[None].head).shape[1],
        pooling=model.pooling,
    )
    return EmbeddingTask(info, PaddedRunner(run, device.type, executor), config, prompts)


def _load_reranker(
    config: RerankerConfig, folder: Path, device: torch.device, dtype: torch.dtype, executor: ForwardExecutor
) -> Task:
    encoder = PairEncoder.load(folder, device, dtype, config.trust_remote_code)
    copy_mapped_weights(encoder)
    quantize_linear_layers(encoder.transformer, config, device)
    max_length = encoder.resolve_max_length(config.max_length)
    settings = dtype_name(dtype), max_length, config.quantization, encoder.head_pad_id, encoder.is_unbatched
    labels = LogitHead.from_config(encoder.transformer.config)
    info = ModelInfo(
        fingerprint=fingerprint(model_files(folder), *settings),
        device=device.type,
        dtype=dtype_name(dtype),
        runtime="unbatched" if encoder.is_unbatched else "padded",
        max_length=max_length,
        labels=labels.labels,
    )
    texts = EncoderTokenizer(copy_backend(encoder.tokenizer), max_length, keep_end=True)
    runner = PaddedRunner(encoder.score, device.type, executor)
    return ScoringTask(
        info, runner, config, labels, texts, encoder.pair_tokenizer(max_length), encoder.activate
    )
