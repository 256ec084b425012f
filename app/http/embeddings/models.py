"""Finds the model for an encoder's route that need not name one."""

from app.errors import ModelNotFound
from app.gateway.gateway import Gateway
from app.messages import Target


async def resolve_or_first(
    gateway: Gateway, kind: str, model: str | None, fingerprint: str | None, sparse: bool = False
) -> Target:
    """Resolve `model`, or if it is None, the config's first model of this kind."""
    name = gateway.first_of_kind(kind, sparse) if model is None else model
    if name is None:
        raise ModelNotFound(f"This server has no {kind}.", "model")
    return await gateway.resolve(Target(name, fingerprint))
