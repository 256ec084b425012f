"""One change to a server, and running a list of them in an order that the server accepts."""

from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from app.cli.connection import Connection
from app.cli.terminal import print_line, print_warning
from app.errors import RemoteError

DEPENDENCY = "dependency"  # the code with which a server refuses a change that needs another one first
_ROUTES = {"model": "/v1/models", "alias": "/v1/aliases"}


@dataclass
class Step:
    """Adds, changes or removes one model or alias."""

    verb: Literal["add", "reload", "update", "remove"]
    kind: Literal["model", "alias"]
    name: str
    etag: str | None  # so that the server refuses the step if someone else has changed the name meanwhile
    body: dict[str, Any] | None = None
    details: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.verb} {self.kind} {self.name}"

    def send(self, server: Connection, **query: Any) -> dict[str, Any]:
        """Make the change. There is no timeout, because a model may take long to download and load."""
        method = "DELETE" if self.verb == "remove" else "PUT"
        path = f"{_ROUTES[self.kind]}/{quote(self.name, safe='')}"
        query |= {"etag": self.etag} if self.etag else {}
        return server.request(method, path, json=self.body, params=query, timeout_s=None)


def run_steps(server: Connection, steps: list[Step]) -> None:
    """Run the steps until one fails. Then say which were applied, and raise its error."""
    pending, done = [*steps], list[Step]()
    try:
        while pending:
            done.append(step := _run_first_possible(server, pending))
            pending.remove(step)
    finally:
        if pending:
            print_line(f"Applied: {', '.join(map(str, done)) or 'nothing'}.")
            print_line(f"Not applied: {', '.join(map(str, pending))}.")


def _run_first_possible(server: Connection, pending: list[Step]) -> Step:
    """Run and return the first step that does not have to wait for another."""
    refusals: list[str] = []
    for step in pending:
        print(f"{step} ... ", end="", flush=True)
        try:
            reply = step.send(server)
        except RemoteError as error:
            refusal = f"Could not {step}: {error.message}"
            # An alias may be refused only because its target belongs to a step that is waiting.
            if error.code == DEPENDENCY or (refusals and step.kind == "alias" and error.status in (400, 404)):
                print_line("waits for another step")
                refusals.append(refusal)
                continue
            print_line("failed" if error.status < 500 else "failed, or its reply was lost")
            raise RemoteError(refusal) from None
        except KeyboardInterrupt:
            print_line("interrupted, but the server may still finish it")
            raise
        print_line("done")
        print_warning(reply)
        return step
    raise RemoteError("\n".join(refusals))
