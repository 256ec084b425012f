"""Builds the task of a base model or an adapter: its tokenizers, its head and its description."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from app.config import InputLimits, RouterConfig
from app.encoders.logits import LogitHead
from app.encoders.micro_batches import FloatArray
from app.encoders.models.chat_pairs import ChatPairTokenizer, choose_renderer
from app.encoders.models.tokenizer import EncoderTokenizer, PairTokenizer, TokenizedInput
from app.encoders.models.vocabulary import resolve_max_length
from app.encoders.native.backbone import HeadLayer
from app.encoders.native.heads import Layer, Linear, Norm, PooledHead, SpladeHead
from app.encoders.native.model import FineTune, NativeModel
from app.encoders.native.saved_modules import NotNativeError, SavedModules, torch_activation
from app.encoders.native.setfit import read_setfit
from app.encoders.router import storage
from app.encoders.router.inputs import RouterTokenizer
from app.encoders.router.task import SharedRouterTask
from app.encoders.tasks import EmbeddingTask, PromptedTokenizer, ScoringTask, Task, to_rows
from app.errors import LoadError
from app.messages import ModelInfo
from app.quantization.formats import dtype_name

_SPLADE_KEYS = ("pooling_strategy", "activation_function", "embedding_dimension", "word_embedding_dimension")


class TaskBuilder:
    """A builder with a method for each kind of task. Each runs a sample, so that a misfit fails the load."""

    def __init__(self, model: NativeModel, tuned: FineTune) -> None:
        self._model, self._tuned, self._backbone = model, tuned, model.backbone
        self._backend, config = tuned.tokenizer.backend_tokenizer, model.config
        self._limits = config if isinstance(config, InputLimits) else InputLimits()
        self._device = model.backbone.kernels.device

    def embedding(self, pooling: str | None = None) -> Task:
        """Return a task that embeds. `pooling` replaces the model's own."""
        saved = self._tuned.saved
        if saved.model_type == "CrossEncoder":
            raise NotNativeError("it is a cross-encoder")
        max_length, is_sparse = (
            self._max_length(saved),
            pooling == "splade" or saved.model_type == "SparseEncoder",
        )
        head = self._splade_head() if is_sparse else self._sentence_head(pooling)
        prompts = {}
        for name, prompt in saved.prompts.items():
            tokenizer = EncoderTokenizer(
                self._backend, min(prompt.max_length or max_length, max_length), prompt.text
            )
            prompts[name] = PromptedTokenizer(prompt.text, tokenizer, self._after_prompt(head, prompt.text))
        sample = self._run(prompts[None].tokenizer.encode(["a"], truncate=True), head)
        if isinstance(head, SpladeHead):
            info = self._info(max_length, dim=self._backbone.config.vocab_size, pooling="splade")
        else:
            info = self._info(
                max_length, dim=len(sample), pooling=head.modes[0] if len(head.modes) == 1 else None
            )
        return EmbeddingTask(info, self._model.runner, self._limits, prompts, self._tuned.lora)

    def scoring(self) -> Task:
        """Return the task of a sequence classifier, a cross-encoder, or a language model that reranks."""
        tuned, backbone = self._tuned, self._backbone
        saved = tuned.saved if tuned.saved.model_type == "CrossEncoder" else SavedModules(tuned.saved.folder)
        if others := [module.name for module in saved.modules if module.name != "LogitScore"]:
            raise NotNativeError(f"it scores with a {others[0]} module")
        max_length, prompt = self._max_length(saved), saved.prompts[None].text
        has_classifier = f"{backbone.classifier[-1].name}.weight" in tuned.head_weights
        if not has_classifier and not (saved.modules or _is_language_model(tuned.config)):
            raise LoadError(f"The model in {saved.folder} is no cross-encoder: it has no scoring head.")
        if has_classifier:
            layers, pad_id = self._layers(backbone.classifier), tuned.config.pad_token_id
            head = PooledHead((backbone.classifier_pooling,), layers, pad_id=pad_id)
        else:
            head = PooledHead(("lasttoken",), (self._answer_layer(saved),))

        pairs: PairTokenizer
        texts = None
        if saved.message_format or not has_classifier:
            render = choose_renderer(
                tuned.tokenizer, tuned.chat_template, prompt, saved.transformer, saved.message_format
            )
            pairs = ChatPairTokenizer(self._backend, max_length, render)
        else:
            has_types = "token_type_ids" in tuned.tokenizer.model_input_names
            pairs = PairTokenizer(self._backend, max_length, prompt, has_types)
            texts = EncoderTokenizer(self._backend, max_length, keep_end=True)
        count = len(self._run(pairs.encode([("a", "b")], truncate=True), head))
        labels = LogitHead.from_config(tuned.config, count)
        activation = partial(_activate, torch_activation(_activation_name(saved, tuned.config)))
        info = self._info(max_length, labels=labels.labels)
        return ScoringTask(
            info, self._model.runner, self._limits, labels, texts, pairs, activation, head, tuned.lora
        )

    def setfit(self, folder: Path) -> Task:
        saved, (weight, bias, labels, normalizes) = self._tuned.saved, read_setfit(folder)
        prompt, max_length = saved.prompts[None].text, self._max_length(saved)
        body = self._after_prompt(self._sentence_head(with_last_normalize=True), prompt)
        linear = Linear(weight.to(self._device), bias.to(self._device))
        head = replace(body, layers=(*body.layers, *[F.normalize] * normalizes, linear))
        texts = EncoderTokenizer(self._backend, max_length, prompt, keep_end=True)
        self._run(texts.encode(["a"], truncate=True), head)
        info, runner = self._info(max_length, labels=labels.labels), self._model.runner
        return ScoringTask(info, runner, self._limits, labels, texts, None, head=head, lora=self._tuned.lora)

    def trained_router(self, folder: Path) -> Task:
        """Return the task of a folder from `train-router`."""
        tuned, (trained, min_confidence), config = self._tuned, storage.read_head(folder), self._model.config
        buckets = (config if isinstance(config, RouterConfig) else RouterConfig(source=config.source)).buckets
        prompt, max_length = tuned.saved.prompts[None].text, min(self._max_length(tuned.saved), max(buckets))
        tokenizer = RouterTokenizer(
            self._backend, tuned.tokenizer.pad_token_id, max_length, trained.spec, prompt
        )
        head = self._after_prompt(self._sentence_head(), prompt)
        dim = len(self._run(EncoderTokenizer(self._backend, max_length).encode(["a"], truncate=True), head))
        if dim != trained.dim:
            raise LoadError(
                f"The head in {folder} takes {trained.dim} dimensions, and the encoder gives {dim}."
            )
        info = self._info(
            max_length,
            labels=trained.labels,
            uses_history=trained.spec.uses_history,
            features=len(trained.spec.default_features),
            min_confidence=min_confidence,
        )
        return SharedRouterTask(info, self._model.runner, tokenizer, trained.for_serving(), head, tuned.lora)

    def _info(self, max_length: int, **fields: Any) -> ModelInfo:
        kernels = self._backbone.kernels
        place = kernels.device.type, dtype_name(kernels.activation_dtype), "packed"
        return ModelInfo(
            self._tuned.fingerprint, *place, max_length, warnings=tuple(kernels.warnings), **fields
        )

    def _run(self, inputs: list[TokenizedInput], head: PooledHead | SpladeHead) -> FloatArray:
        return self._model.runner.run(to_rows(inputs, head, self._tuned.lora))[0]

    def _max_length(self, saved: SavedModules) -> int:
        config, own = (
            self._model.config,
            saved.transformer.get("max_seq_length") or self._tuned.tokenizer_length,
        )
        own = min(own, max(config.buckets)) if isinstance(config, RouterConfig) else own
        return resolve_max_length(self._limits.max_length, own, self._backbone.max_positions)

    def _sentence_head(self, pooling: str | None = None, with_last_normalize: bool = False) -> PooledHead:
        saved, config = self._tuned.saved, self._tuned.config
        if saved.model_type:
            modes, layers = saved.pooling()[0], saved.layers(self._device, with_last_normalize)
        else:
            is_causal = _is_language_model(config) and getattr(config, "is_causal", True)
            modes, layers = ("lasttoken" if is_causal else "mean",), ()
        return PooledHead((pooling,) if pooling else modes, layers)

    def _after_prompt(self, head: Any, prompt: str) -> Any:
        """Return the head for texts with this prompt, which the model's pooling may leave out."""
        saved = self._tuned.saved
        if not (prompt and isinstance(head, PooledHead) and saved.model_type) or saved.pooling()[1]:
            return head
        ids = self._backend.encode(prompt).ids
        return replace(head, prompt_length=len(ids) - (ids[-1] in self._tuned.tokenizer.all_special_ids))

    def _splade_head(self) -> SpladeHead:
        saved, layers = self._tuned.saved, self._backbone.language_head
        if len(layers) < 2 or f"{layers[0].name}.weight" not in self._tuned.head_weights:
            raise LoadError(
                f"SPLADE needs a masked language model, and the one in {saved.folder} has no such head."
            )
        settings = {}
        if saved.model_type == "SparseEncoder":
            if [module.name for module in saved.modules] != ["SpladePooling"]:
                raise LoadError(
                    f"The sparse encoder in {saved.folder} is not SPLADE, which is the kind that is served."
                )
            saved.modules[0].check_keys({*_SPLADE_KEYS, "chunk_size"})
            settings = saved.modules[0].config
        self._check_keeps_embedding()
        uses_sum = settings.get("pooling_strategy") == "sum"
        logarithms = 2 if settings.get("activation_function") == "log1p_relu" else 1
        return SpladeHead(self._layers(layers[:-1]), self._model.packed_output_layer, uses_sum, logarithms)

    def _answer_layer(self, saved: SavedModules) -> Linear:
        """Return the layer that gives a language model's logit for "yes", less its logit for "no"."""
        if len(self._backbone.language_head) != 1 or getattr(
            self._tuned.config, "final_logit_softcapping", None
        ):
            raise NotNativeError("its logits are no linear function of its hidden states")
        self._check_keeps_embedding()
        if module := saved.find("LogitScore"):
            yes, no = module.config["true_token_id"], module.config.get("false_token_id")
        else:
            yes, no = map(self._backend.token_to_id, ("yes", "no"))
            if yes is None or no is None:
                raise LoadError(
                    f"The model in {saved.folder} has no scoring head, and no tokens 'yes' and 'no'."
                )
        weight, _ = self._model.output_layer()
        return Linear(
            (weight[yes].float() - (0 if no is None else weight[no].float()))[None].to(self._device)
        )

    def _check_keeps_embedding(self) -> None:
        if self._tuned.lora and self._tuned.lora.embedding:
            raise LoadError("It changes the token embeddings, which this model's head may share. Merge it.")

    def _layers(self, layers: tuple[HeadLayer, ...]) -> tuple[Layer, ...]:
        weights, built = self._tuned.head_weights, list[Layer]()
        for name, activation, has_bias in layers:
            if missing := [
                key for key in (f"{name}.weight", f"{name}.bias")[: 1 + has_bias] if key not in weights
            ]:
                hint = " The adapter was trained on random ones, which were not saved." * bool(
                    self._tuned.lora
                )
                raise LoadError(
                    f"The checkpoint in {self._model.folder} lacks weights, such as {missing[0]}.{hint}"
                )
            weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"] if has_bias else None
            built.append(
                Linear(weight, bias, activation)
                if weight.ndim == 2
                else Norm(weight, bias, self._backbone.eps)
            )
        return tuple(built)


def _is_language_model(config: Any) -> bool:
    return bool(config.architectures) and config.architectures[0].endswith("ForCausalLM")


def _activation_name(saved: SavedModules, config: Any) -> str:
    """Return a cross-encoder's activation, which each version of sentence-transformers saves elsewhere."""
    name = saved.model.get("activation_fn") or getattr(config, "sentence_transformers", {}).get(
        "activation_fn"
    )
    return str(name or getattr(config, "sbert_ce_default_activation_function", None) or "torch.nn.Sigmoid")


def _activate(activation: Layer, logits: FloatArray) -> FloatArray:
    return np.asarray(activation(torch.from_numpy(logits)))
