"""The named prompts of a sentence-transformers model, and the settings that go with each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer


@dataclass(frozen=True)
class PoolingParams:
    """The settings for the modules after the transformer. Texts with equal settings share a forward pass."""

    prompt_length: int | None = None  # leading tokens that pooling leaves out
    task: str | None = None  # picks the branch of a sentence-transformers Router module

    def features(self) -> dict[str, Any]:
        """Return the settings as entries of sentence-transformers' feature dict."""
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class EmbeddingPrompt:
    """A text that is prepended to each input, with the length limit and the pooling that go with it."""

    text: str = ""
    max_length: int | None = None  # queries and documents may each have their own
    pooling: PoolingParams = PoolingParams()


PromptsByName = dict[str | None, EmbeddingPrompt]  # the default is under None

NO_PROMPTS: PromptsByName = dict.fromkeys([None, "query", "document"], EmbeddingPrompt())


def read_prompts(model: "SentenceTransformer") -> PromptsByName:
    """Return the model's prompts.

    "query" and "document" are always among them, and act as `encode_query` and `encode_document` do.
    """
    from sentence_transformers.sentence_transformer.modules import Pooling, Router

    first: Any = model[0]
    max_lengths = {"query": first.query_length, "document": first.document_length}
    pools_prompt = all(module.include_prompt for module in model.modules() if isinstance(module, Pooling))
    has_router = any(isinstance(module, Router) for module in model)

    def build(text: str, task: str | None) -> EmbeddingPrompt:
        prompt_length = None if pools_prompt else first.preprocess(["a"], prompt=text).get("prompt_length")
        pooling = PoolingParams(prompt_length, task if has_router else None)
        return EmbeddingPrompt(text, max_lengths.get(task or ""), pooling)

    default = model.prompts.get(model.default_prompt_name or "")
    prompts: PromptsByName = {None: build(default or "", None)}
    for name in {*max_lengths, *model.prompts}:
        prompts[name] = build(model.prompts.get(name, default) or "", name if name in max_lengths else None)
    return prompts
