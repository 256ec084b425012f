"""The parameters that the encoders' routes share, whichever protocol they come from."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from app.errors import InvalidRequest
from app.messages import ClassifyPairsRequest, ClassifyRequest, EmbedRequest, RerankRequest, Scores, Target
from app.protocol.dialects import ENCODER_DEMANDS, ENCODER_HINTS, NO_OP_KEYS
from app.protocol.fields import ShortString
from app.protocol.objects import RequestBody, TruncationLength, named

Side = Annotated[
    Literal["left", "right"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]
InputType = Literal[
    "search_query", "search_document", "classification", "clustering", "query", "document", "passage"
]
_PROMPT_NAMES = dict.fromkeys(["search_query", "query"], "query")
_PROMPT_NAMES |= dict.fromkeys(["search_document", "document", "passage"], "document")


class EncoderFields(RequestBody):
    """The model, and what to do with an input that is too long for it."""

    no_op_keys = NO_OP_KEYS | {"options"}  # of Hugging Face's API: whether to wait, and to use its cache
    hint_keys = ENCODER_HINTS
    unsupported_keys = ENCODER_DEMANDS
    truncates_by_default: ClassVar[bool | None] = None  # None: as the model's config says

    model: str | None = None
    truncate: bool | Literal["NONE", "START", "END"] | None = None
    truncation_side: Annotated[Side, named("truncation_side", "truncation_direction")] = "right"
    truncate_prompt_tokens: Annotated[
        TruncationLength | None, named("truncate_prompt_tokens", "max_tokens")
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _lift_parameters(cls, data: Any) -> Any:
        """Move the keys under `parameters`, where Hugging Face's clients put them, to the top."""
        if isinstance(data, dict) and isinstance(data.get("parameters"), dict):
            own = {key: value for key, value in data.items() if key != "parameters" and value is not None}
            return data["parameters"] | own
        return data

    def _truncation(self) -> dict[str, Any]:
        """Return the fields of an `EmbedRequest` or a `RerankRequest` that say how to cut an input."""
        limit, truncate = self.truncate_prompt_tokens, self.truncate
        if truncate is None:
            truncate = True if limit else self.truncates_by_default
        return {
            "truncate": None if truncate is None else truncate not in (False, "NONE"),
            "truncate_left": self.truncation_side == "left" or truncate == "START",
            "max_tokens": None if limit == -1 else limit,
        }

    def to_classify_request(self, target: Target, texts: list[str], **options: Any) -> ClassifyRequest:
        cut = self._truncation()
        if cut["max_tokens"] or (cut["truncate"] and cut["truncate_left"]):
            param = "truncate_prompt_tokens" if cut["max_tokens"] else "truncation_direction"
            message = f"A classifier takes no '{param}': it keeps both ends of a text. Send 'truncate': true."
            raise InvalidRequest(message, param)
        return ClassifyRequest(target, texts, cut["truncate"], **options)


class EmbeddingFields(EncoderFields):
    """The fields that say how to embed."""

    normalize: Annotated[bool, named("normalize", "use_activation")] = True
    dimensions: Annotated[PositiveInt | None, named("dimensions", "output_dimension")] = None
    prompt_name: ShortString | None = None
    input_type: InputType | None = None

    def to_request(self, target: Target, inputs: list[Any], prompt_name: str | None = None) -> EmbedRequest:
        """Return the request for some inputs. `prompt_name` applies unless the body names a prompt."""
        prompt_name = self.prompt_name or _PROMPT_NAMES.get(self.input_type or "", prompt_name)
        return EmbedRequest(
            target,
            inputs,
            self.normalize,
            prompt_name=prompt_name,
            dimensions=self.dimensions,
            **self._truncation(),
        )


class ScoringFields(EncoderFields):
    """The fields that say how to score pairs of texts."""

    raw_scores: bool = False
    use_activation: Annotated[bool, named("use_activation", "activation")] = True
    max_tokens_per_doc: NonNegativeInt = Field(default=0, description="0: no limit")

    @property
    def wants_logits(self) -> bool:
        return self.raw_scores or not self.use_activation

    def to_request(self, target: Target, query: str, documents: list[str]) -> RerankRequest:
        limit = self.max_tokens_per_doc or None
        return RerankRequest(target, query, documents, max_document_tokens=limit, **self._truncation())

    def to_pairs_request(self, target: Target, pairs: list[tuple[str, str]]) -> ClassifyPairsRequest:
        limit = self.max_tokens_per_doc or None
        return ClassifyPairsRequest(target, pairs, max_document_tokens=limit, **self._truncation())

    def scores(self, result: Scores, as_probabilities: bool) -> list[float]:
        """Return the logits if they are asked for, and otherwise the route's own kind of score."""
        usual = result.probabilities if as_probabilities else result.scores
        scores: list[float] = (result.logits if self.wants_logits else usual).tolist()
        return scores


class RankingFields(ScoringFields):
    """A query, and which of its results to return."""

    query: str
    top_n: Annotated[NonNegativeInt, named("top_n", "top_k"), Field(description="0: all")] = 0
    return_documents: Annotated[bool, named("return_documents", "return_text")] = False

    def best(self, result: Scores) -> list[int]:
        """Return the indexes of the results to give, best first."""
        indexes: list[int] = (-result.logits).argsort(kind="stable")[: self.top_n or None].tolist()
        return indexes
