"""The base classes of request objects, and the types of their lists."""

from functools import cache
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import pydantic_core
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    Tag,
    model_validator,
)

from app.errors import InvalidRequest
from app.protocol.ignored import ignore, ignore_unknown_key
from app.registry.context import current_request

T = TypeVar("T")
_MAX_UNKNOWN_KEYS = 64  # in one object
_MAX_KEYS = 1024  # with those that are null
# Validation stops at a list's first error, as a million errors would block the event loop for seconds.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
NonEmptyList = Annotated[FailFastList[T], Field(min_length=1)]
TokenIds = NonEmptyList[NonNegativeInt]
TruncationLength = Annotated[int, Field(ge=1, lt=2**31)] | Literal[-1]  # -1: as many tokens as fit
RouterFeatures = Annotated[FailFastList[Annotated[float, Field(ge=-1e30, le=1e30)]], Field(max_length=1024)]


class Unsupported(NamedTuple):
    """A key for a feature that we lack: the values that leave it off, and what the error suggests."""

    off_values: list[Any]
    remedy: str


def unsupported(remedy: str = "leave it out", **off_values: list[Any]) -> dict[str, Unsupported]:
    """Return the entries of `unsupported_keys` for keys that share one suggested workaround."""
    return {key: Unsupported(values, remedy) for key, values in off_values.items()}


def named(*names: str) -> Any:
    """Return the annotation of a field that has other names in other dialects. `/docs` shows the first."""
    return Field(validation_alias=AliasChoices(*names))


class RequestObject(BaseModel):
    """A JSON object in a request, which follows the rule in `app.protocol.ignored`. Null counts as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Keys that cannot change the answer.
    no_op_keys: ClassVar[frozenset[str]] = frozenset()
    # Hints that we pass over, each with the values that ask for nothing.
    hint_keys: ClassVar[dict[str, list[Any]]] = {}
    unsupported_keys: ClassVar[dict[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        """Apply the rule to each key that is no field, and return the fields that are not null."""
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_KEYS:
            raise ValueError(f"It has over {_MAX_UNKNOWN_KEYS} unknown keys")
        fields, given, names = _field_names(cls), {}, dict[str, str]()
        others = {
            k: v for k, v in data.items() if v is not None and k not in fields and k not in cls.no_op_keys
        }
        if len(others) > _MAX_UNKNOWN_KEYS:
            raise ValueError(f"It has over {_MAX_UNKNOWN_KEYS} unknown keys")
        for key, value in others.items():
            cls._check_other_key(key, value)
        for key, value in data.items():
            if value is not None and key in fields:
                if (first := names.setdefault(fields[key], key)) != key and data[first] != value:
                    raise InvalidRequest(f"'{first}' and '{key}' mean the same, and differ. Give one.", key)
                given[key] = value
        return given

    @classmethod
    def _check_other_key(cls, key: str, value: Any) -> None:
        if demand := cls.unsupported_keys.get(key):
            if not any(_json_equal(value, off) for off in demand.off_values):
                raise InvalidRequest(f"This server does not support '{key}'; {demand.remedy}.", key)
        elif key not in cls.hint_keys:
            ignore_unknown_key(key, [*cls.hint_keys, *cls.unsupported_keys, *_field_names(cls)])
        elif not any(_json_equal(value, off) for off in cls.hint_keys[key]):
            ignore(key)


@cache
def _field_names(model: type[RequestObject]) -> dict[str, str]:
    """Return the field that each key fills."""
    names: dict[str, str] = {}
    for name, field in model.model_fields.items():
        alias = field.validation_alias or name
        names |= dict.fromkeys(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]), name)
    return names


def _json_equal(value: Any, other: Any) -> bool:
    """Compare two values as JSON does, where `true` is not 1."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


class RequestBody(RequestObject):
    """The top-level JSON object of a request."""

    @model_validator(mode="before")
    @classmethod
    def _check_unicode(cls, data: Any) -> Any:
        """Reject lone surrogates, which JSON can encode but no tokenizer accepts."""
        for key, value in islice(data.items(), _MAX_KEYS) if isinstance(data, dict) else ():
            try:
                pydantic_core.to_json([key, value])
            except pydantic_core.PydanticSerializationError:
                name = ascii(key[:100])[1:-1]
                message = f"'{name}' holds a lone surrogate, which is not text, or is nested too deeply."
                raise InvalidRequest(message, name) from None
        return data

    @model_validator(mode="before")
    @classmethod
    def _note_session(cls, data: Any) -> Any:
        """Take the session that an alias sticks to from the body, if no header has named one."""
        if isinstance(data, dict) and (context := current_request()).session is None:
            metadata = data.get("metadata")
            anthropic_user = metadata.get("user_id") if isinstance(metadata, dict) else None
            keys = "session_id", "user", "safety_identifier", "prompt_cache_key"
            names = [*map(data.get, keys), anthropic_user]
            context.session = next(
                (str(name) for name in names if name and isinstance(name, str | int)), None
            )
        return data


WithKey = Annotated[T, Tag("with")]
WithoutKey = Annotated[T, Tag("without")]


def by_key(*path: str) -> Discriminator:
    """Return what chooses between the `WithKey` and the `WithoutKey` form of a route's body."""

    def choose(body: Any) -> str:
        for key in path:
            body = body.get(key) if isinstance(body, dict) else None
        return "without" if body is None else "with"

    return Discriminator(choose)


def as_batch(value: str | list[Any]) -> list[Any]:
    """Wrap a single text or a single list of token ids in a list. A batch of either is returned as it is."""
    return [value] if isinstance(value, str) or isinstance(value[0], int) else value
