"""A sentence-transformers model's prompts, and all else that it does differently for each."""

from dataclasses import dataclass
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Router


@dataclass(frozen=True)
class Readout:
    """What the modules after the transformer must know. Texts that agree in it can share a forward pass."""

    prompt_length: int | None = None  # leading tokens that pooling leaves out
    task: str | None = None  # picks a Router module's branch

    def features(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class Prompt:
    text: str = ""
    max_length: int | None = None  # a limit of its own, which queries and documents may have
    readout: Readout = Readout()


Prompts = dict[str | None, Prompt]  # under None is the default

NO_PROMPTS: Prompts = dict.fromkeys([None, "query", "document"], Prompt())


def read_prompts(model: SentenceTransformer) -> Prompts:
    """The names "query" and "document" are always there, and mean `encode_query` and `encode_document`."""
    first: Any = model[0]
    limits = {"query": first.query_length, "document": first.document_length}
    pools_prompt = all(part.include_prompt for part in model.modules() if isinstance(part, Pooling))
    branches = any(isinstance(part, Router) for part in model)

    def describe(text: str, task: str | None) -> Prompt:
        skipped = None if pools_prompt else first.preprocess(["a"], prompt=text).get("prompt_length")
        return Prompt(text, limits.get(task or ""), Readout(skipped, task if branches else None))

    default = model.prompts.get(model.default_prompt_name or "")
    prompts: Prompts = {None: describe(default or "", None)}
    for name in {*limits, *model.prompts}:
        prompts[name] = describe(model.prompts.get(name, default) or "", name if name in limits else None)
    return prompts
