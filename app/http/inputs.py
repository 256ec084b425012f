"""The values that FastAPI injects into routes."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any

from fastapi import Depends, Header, Request

from app.admin.service import AdminService
from app.admin.status import Status
from app.gateway.gateway import Gateway


async def _get_gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def inject(service: type[AdminService]) -> Any:
    """Return a FastAPI dependency that gives a route one of the admin services."""

    async def create(request: Request) -> AdminService:
        return service(await _get_gateway(request))

    return Depends(create)


async def _open_exit_stack() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


GatewayDep = Annotated[Gateway, Depends(_get_gateway)]
AdminDep = Annotated[AdminService, inject(AdminService)]
StatusDep = Annotated[Status, inject(Status)]
# Closes once the response is sent or the client has gone. A streamed response outlives its route function.
ExitStackDep = Annotated[AsyncExitStack, Depends(_open_exit_stack)]
# A client sends this header to pin its request to one version of a model.
FingerprintHeader = Annotated[
    str | None, Header(alias="X-Model-Fingerprint", description="Answer with these weights or refuse.")
]
