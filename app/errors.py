"""Every error a user can meet, and the one table from error to HTTP status."""

from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")


class RoundhouseError(Exception):
    """An error whose message is written for the user. It pickles, so it can pass between deployments."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class ConfigError(RoundhouseError):
    """The config cannot be served as written."""


class LoadError(RoundhouseError):
    """A model, an adapter or a file of examples is missing, damaged or cannot be served exactly."""


class InvalidRequest(RoundhouseError):
    """The request is not valid. `param` names the field at fault."""


class ContextLengthExceeded(InvalidRequest):
    """The input is longer than the model, or its KV cache, can take."""


class InvalidApiKey(RoundhouseError):
    """A key is required and the request lacks it. `reason` lets a client tell the causes apart."""

    def __init__(self, message: str, reason: str = "unknown_key") -> None:
        super().__init__(message)
        self.reason = reason


class Forbidden(RoundhouseError):
    """The caller is known, and may not do this."""


class ModelNotAllowed(Forbidden):
    """The request's key is limited to other models."""


class RateLimited(RoundhouseError):
    """The request's key has used up its requests or its tokens for now."""

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class NotFound(RoundhouseError):
    """Nothing is stored under the requested id."""


class ModelNotFound(RoundhouseError):
    """No model has the requested name."""


class ModelNotLoaded(RoundhouseError):
    """A gRPC call names no model, and its caller has not selected exactly one."""


class ModelIdentityMismatch(RoundhouseError):
    """The request expects other weights than those that would answer it."""


class Conflict(RoundhouseError):
    """What the request would change is no longer as its sender saw it."""


class DependencyConflict(Conflict):
    """A change to a model needs another change first."""


class RequestTooLarge(RoundhouseError):
    """The body is over the size limit."""


class RequestTimeout(RoundhouseError):
    """The client stopped sending its request."""


class Overloaded(RoundhouseError):
    """The model's slots and its queue are full."""

    def __init__(self, message: str, running: int = 0, queued: int = 0) -> None:
        super().__init__(message)
        self.running = running
        self.queued = queued


class ModelFault(RoundhouseError):
    """The model ran and gave no usable result, such as NaN."""


class OutOfMemory(ModelFault):
    """A step did not fit a pipeline stage's GPU. A smaller step may fit."""


class ModelUnavailable(RoundhouseError):
    """The model failed to load, or its replica died."""


class ReplicaLost(ModelUnavailable):
    """The replica died or failed while it had the request. Another replica may finish it."""


class StreamPaused(RoundhouseError):
    """A generation was stopped, because its client fell behind or its slot was needed. It will resume."""


class QueueTimeout(RoundhouseError):
    """The request did not start in time, and never will."""


class RemoteError(RoundhouseError):
    """A remote model's server answered with an error, or did not answer."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 502,
        code: str = "remote_error",
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message, param)
        self.status = status
        self.code = code
        self.retry_after = retry_after


def http_status(error: RoundhouseError) -> tuple[int, str]:
    if isinstance(error, RemoteError):
        return error.status, error.code
    return HTTP_STATUS.get(type(error), (500, "internal_error"))


def is_outage(error: RoundhouseError) -> bool:
    """Whether the model is at fault and not the request, so that a fallback may succeed."""
    status, _ = http_status(error)
    return status == 429 or status >= 500


async def as_value(work: Awaitable[Result]) -> Result | RoundhouseError:
    """Return an expected error instead of raising it, because Serve logs a traceback for each one raised."""
    try:
        return await work
    except RoundhouseError as error:
        return error


HTTP_STATUS: dict[type[RoundhouseError], tuple[int, str]] = {
    InvalidRequest: (400, "invalid_request"),
    ContextLengthExceeded: (400, "context_length_exceeded"),
    InvalidApiKey: (401, "invalid_api_key"),
    Forbidden: (403, "forbidden"),
    ModelNotAllowed: (403, "model_not_allowed"),
    NotFound: (404, "not_found"),
    ModelNotFound: (404, "model_not_found"),
    ModelIdentityMismatch: (404, "model_identity_mismatch"),
    RequestTimeout: (408, "request_timeout"),
    Conflict: (409, "conflict"),
    DependencyConflict: (409, "dependency"),
    ModelNotLoaded: (412, "model_not_loaded"),
    RequestTooLarge: (413, "request_too_large"),
    Overloaded: (429, "overloaded"),
    RateLimited: (429, "rate_limit_exceeded"),
    ModelFault: (500, "model_fault"),
    OutOfMemory: (500, "model_fault"),
    ModelUnavailable: (503, "model_unavailable"),
    ReplicaLost: (503, "model_unavailable"),
    LoadError: (503, "model_unavailable"),
    QueueTimeout: (504, "queue_timeout"),
}
