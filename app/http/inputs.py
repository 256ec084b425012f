"""What routes take: the base of every request body, and the values that FastAPI injects."""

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

Item = TypeVar("Item")
# Validation runs on the event loop, and an error for each of a million items would hold it for seconds.
Items = Annotated[list[Item], Field(fail_fast=True)]
Some = Annotated[Items[Item], Field(min_length=1)]
TokenIds = Some[NonNegativeInt]
Features = Annotated[Items[Annotated[float, Field(ge=-1e30, le=1e30)]], Field(max_length=1024)]


class Part(BaseModel):
    """A JSON object in a request. Every key is honoured, harmless or refused; null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Keys that cannot change the answer.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Features that we lack, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, list[Any]]] = {}
    # What to tell a client that asks for one, where there is more to say than to leave it out.
    advice: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _account_for_every_key(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None and key not in cls.harmless}
        for key in [key for key in given if key not in _keys(cls)]:
            if key not in cls.unsupported:
                hint = nearest(key[:100], _keys(cls))
                raise InvalidRequest(f"Unknown parameter {key[:100]!r} (did you mean '{hint}'?).", key[:100])
            if not any(_same(given[key], neutral) for neutral in cls.unsupported[key]):
                advice = cls.advice.get(key, "leave it out")
                raise InvalidRequest(f"This server does not support '{key}'; {advice}.", key)
        return given


@cache
def _keys(part: type[Part]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in part.model_fields.items())


def _same(value: Any, other: Any) -> bool:
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


class Body(Part):
    @model_validator(mode="before")
    @classmethod
    def _refuse_broken_text(cls, data: Any) -> Any:
        """JSON can spell half of a surrogate pair, which no tokenizer takes."""
        for key, value in data.items() if isinstance(data, dict) else ():
            try:
                pydantic_core.to_json([key, value])
            except pydantic_core.PydanticSerializationError:
                name = ascii(key[:100])[1:-1]
                message = f"'{name}' holds a lone surrogate, which is not text, or is nested too deeply."
                raise InvalidRequest(message, name) from None
        return data


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


async def _lifetime() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


GatewayDep = Annotated[Gateway, Depends(_gateway)]
# Unwinds when the response has been sent, or abandoned. A streamed body outlives its route.
Lifetime = Annotated[AsyncExitStack, Depends(_lifetime)]
Fingerprint = Annotated[
    str | None, Header(alias="X-Model-Fingerprint", description="Answer with these weights or refuse.")
]
