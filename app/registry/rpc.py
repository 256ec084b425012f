"""Typed clients for objects in another process."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

Params = ParamSpec("Params")
Result = TypeVar("Result")
Send = Callable[..., Awaitable[Any]]  # takes a method's name, and then its arguments


class Client:
    """The base of a client. A subclass lists the methods that it calls, as in `get = remote(Store.get)`."""

    def __init__(self, send: Send) -> None:
        self.send = send


@overload
def remote(
    method: Callable[Concatenate[Any, Params], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[Client, Params], Coroutine[Any, Any, Result]]: ...
@overload
def remote(
    method: Callable[Concatenate[Any, Params], Result],
) -> Callable[Concatenate[Client, Params], Coroutine[Any, Any, Result]]: ...
def remote(method: Callable[..., Any]) -> Any:
    """Return a client's method, with the parameters and the result of `method`."""
    signature = inspect.signature(method)

    async def call(*args: Any, **kwargs: Any) -> Any:
        client, *values = signature.bind(*args, **kwargs).args
        return await client.send(method.__name__, *values)

    return call
