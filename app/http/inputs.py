"""What routes take: the base classes of request bodies, and the values that FastAPI injects."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from fastapi import Depends, Header, Request
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from app.config import nearest
from app.errors import InvalidRequest
from app.gateway.gateway import Gateway

T = TypeVar("T")
# Validation runs on the event loop, which an error for each of a million items would block for seconds.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
NonEmptyList = Annotated[FailFastList[T], Field(min_length=1)]
TokenIds = NonEmptyList[NonNegativeInt]
RouterFeatures = Annotated[FailFastList[Annotated[float, Field(ge=-1e30, le=1e30)]], Field(max_length=1024)]


class RequestObject(BaseModel):
    """A JSON object in a request.

    Each key is a field, is listed as ignored, or is rejected. A null value counts as an absent key.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Keys that are accepted and dropped, because they cannot change the output.
    ignored_keys: ClassVar[frozenset[str]] = frozenset()
    # Keys of features that we lack, each with the values that leave the feature off and so are accepted.
    unsupported_keys: ClassVar[dict[str, list[Any]]] = {}
    # For an unsupported key, what the error suggests in place of "leave it out".
    hints: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        """Reject unknown and unsupported keys, and drop null and ignored ones."""
        if not isinstance(data, dict):
            return data
        kept = {key: item for key, item in data.items() if item is not None and key not in cls.ignored_keys}
        for key in [key for key in kept if key not in _field_names(cls)]:
            if key not in cls.unsupported_keys:
                hint = nearest(key[:100], _field_names(cls))
                raise InvalidRequest(f"Unknown parameter {key[:100]!r} (did you mean '{hint}'?).", key[:100])
            if not any(_json_equal(kept[key], allowed) for allowed in cls.unsupported_keys[key]):
                hint = cls.hints.get(key, "leave it out")
                raise InvalidRequest(f"This server does not support '{key}'; {hint}.", key)
        return kept


@cache
def _field_names(model: type[RequestObject]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _json_equal(value: Any, other: Any) -> bool:
    """Compare two values as JSON does, where `true` is not 1."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


class RequestBody(RequestObject):
    """The top-level JSON object of a request."""

    @model_validator(mode="before")
    @classmethod
    def _check_unicode(cls, data: Any) -> Any:
        """Reject lone surrogates, which JSON can encode but no tokenizer accepts."""
        for key, value in data.items() if isinstance(data, dict) else ():
            try:
                pydantic_core.to_json([key, value])
            except pydantic_core.PydanticSerializationError:
                name = ascii(key[:100])[1:-1]
                message = f"'{name}' holds a lone surrogate, which is not text, or is nested too deeply."
                raise InvalidRequest(message, name) from None
        return data


def as_batch(value: str | list[Any]) -> list[Any]:
    """Wrap a single text or a single list of token ids in a list. A batch of either is returned as it is."""
    return [value] if isinstance(value, str) or isinstance(value[0], int) else value


async def _get_gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


async def _open_exit_stack() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


GatewayDep = Annotated[Gateway, Depends(_get_gateway)]
# Closes once the response is sent or the client has gone. A streamed response outlives its route function.
ExitStackDep = Annotated[AsyncExitStack, Depends(_open_exit_stack)]
# A client sends this header to pin its request to one version of a model.
FingerprintHeader = Annotated[
    str | None, Header(alias="X-Model-Fingerprint", description="Answer with these weights or refuse.")
]
