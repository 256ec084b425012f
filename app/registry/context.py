"""The context of the request that is being served."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from app.registry.keys import Caller
from app.registry.request_record import RequestRecord


@dataclass
class RequestContext:
    """What the ingress knows about one request apart from its parameters. All its tasks share this object."""

    id: str = ""  # it goes on to the replica, for its log
    caller: Caller = field(default_factory=Caller)
    is_authenticated: bool = False  # whether `caller` is known yet
    session: str | None = None  # its user or conversation. An alias gives a session's requests one target
    is_offline: bool = False  # whether it belongs to a job of the Batch API, so that nobody is waiting for it
    is_strict: bool = False  # whether an input that would be ignored is refused instead
    ignored: dict[str, None] = field(default_factory=dict)  # the names of the inputs that were ignored
    is_counted: bool = False  # towards its key's rate. A request that calls several models counts once
    trace_headers: dict[str, str] = field(default_factory=dict)  # the caller's W3C trace context
    record: RequestRecord = field(default_factory=RequestRecord)

    def identify(self, caller: Caller) -> None:
        self.caller, self.is_authenticated = caller, True

    def activate(self) -> None:
        """Make this the current request of the running task, and of the tasks that it starts."""
        _current.set(self)


_current: ContextVar[RequestContext | None] = ContextVar("request", default=None)


def current_request() -> RequestContext:
    """Return the current request's context. Outside a request, it is that of a new, anonymous one."""
    return _current.get() or RequestContext()


def is_in_request() -> bool:
    """Return whether the running task serves a request, rather than doing the server's own work."""
    return _current.get() is not None
