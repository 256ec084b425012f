"""The router's classifier, which gives each text a probability for each label."""

import gc
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from app.config import RouterConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.executor import ForwardExecutor
from app.encoders.logits import LogitHead
from app.encoders.router.model_cache import ModelCache, can_use_onnx
from app.encoders.router.runners import BucketRunner, ClassifierModel
from app.encoders.router.task import RouterTask
from app.encoders.tasks import Task
from app.errors import InvalidRequest, LoadError, RoundhouseError
from app.messages import Classification, ClassifyPairsRequest, ClassifyRequest, EncoderRequest, ModelInfo
from app.sources.encoder_adapters import SETFIT_HEAD, encoder_folder, is_only_adapter


class Classifier(EncoderBatcher[RouterConfig]):
    """A router's loaded model, which serves batches of requests for it and for its adapters."""

    def __init__(self, name: str, config: RouterConfig, folder: Path, threads: int) -> None:
        super().__init__(name, config, folder, threads)
        labels = list(self.info.labels)
        for label in config.routes:
            if label not in labels:
                raise LoadError(f"`routes` has '{label}', which is no label. The labels are {labels}.")

    @property
    def info(self) -> ModelInfo:
        runner = self.task.runner  # its runtime changes if it fails while serving
        return runner.model.info if isinstance(runner, BucketRunner) else self.task.info

    def classify(self, request: ClassifyRequest) -> Classification:
        """Return the classification for one request, or raise its error."""
        result: Classification | RoundhouseError = self.encode([request])[0]
        if isinstance(result, RoundhouseError):
            raise result
        return result

    def _load(self) -> Task:
        config, folder, threads = self._config, self._folder, self._threads
        is_fine_tune = is_only_adapter(encoder_folder(folder)) or (folder / SETFIT_HEAD).is_file()
        if is_fine_tune and not (config.examples or config.factory):
            return self._load_native()
        cache = ModelCache(config, folder) if can_use_onnx(config) else None
        model: ClassifierModel | None = cache.load(threads) if cache else None
        executor = ForwardExecutor(threads, serial=True)  # a CUDA graph takes one call at a time
        if not model:
            from app.encoders.router.runtimes import load_classifier

            # A model loads on the thread that runs it, because CUDA's libraries initialise for each thread.
            model = executor.submit(load_classifier, self._name, config, folder, threads).result()
            if model.info.runtime == "onnx":
                if cache:
                    cache.save(model)
                gc.collect()  # only reference cycles still hold the torch model
        if config.routes and isinstance(model.head, LogitHead) and model.head.is_regression:
            raise LoadError(
                "The checkpoint is a regression model, which gives scores and no labels to route by."
            )
        return RouterTask(model.info, BucketRunner(self._name, model, executor), model.tokenizer, model.head)

    def _load_native(self) -> Task:
        from app.encoders.native.adapters import load_source

        if self._config.runtime not in ("auto", "eager"):
            raise LoadError(
                f"`runtime: {self._config.runtime}` cannot run an adapter or a SetFit model. Remove it."
            )
        task, self._native = load_source(self._config, self._folder, self._threads)
        return task

    def _base_task(self, request: EncoderRequest) -> Task:
        is_checkpoint = isinstance(self.task, RouterTask) and isinstance(self.task.head, LogitHead)
        if isinstance(request, ClassifyPairsRequest) and is_checkpoint and not self._config.factory:
            return self._pair_task
        return self.task

    @cached_property
    def _pair_task(self) -> Task:
        """The same checkpoint on our kernels, because the router's runtimes take no token types."""
        from app.encoders.native.building import TaskBuilder

        try:
            model = self._native_model()
            return TaskBuilder(model, replace(model.base, fingerprint=self.info.fingerprint)).scoring()
        except LoadError as error:
            message = f"{error.message} To classify pairs, serve '{self._name}' with `kind: reranker`."
            raise InvalidRequest(message, "model") from None
