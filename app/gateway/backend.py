"""The interface between the gateway and one model's deployment."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from app.messages import Delta, GenerateRequest, Result, Started, UnaryRequest

OnStart = Callable[[], None]  # called when a replica begins the request
OnRelease = Callable[[], None]  # called when a generation no longer takes a replica's slot


class Backend(Protocol):
    """One model's deployment: `RayBackend` in a server, and `LocalBackend` in a `LocalClient`.

    A call waits for a free replica, and stops its work if it is cancelled or closed. A failure is raised as
    a RoundhouseError.
    """

    def generate(self, request: GenerateRequest, on_release: OnRelease) -> AsyncGenerator[Started | Delta]:
        """Yield `Started` when the request joins a batch, and then its deltas.

        `on_release` lets the next request have the slot while a slow client still reads the deltas.
        """

    async def call(self, request: UnaryRequest[Result], on_start: OnStart) -> Result:
        """Answer any other request."""
