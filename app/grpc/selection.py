"""Decides which model a call is for, from what it names and what its caller has loaded."""

from app.admin.status import Status
from app.errors import InvalidRequest, ModelIdentityMismatch, ModelNotFound, ModelNotLoaded
from app.gateway.gateway import Gateway
from app.messages import Target
from app.registry.context import current_request
from app.registry.keys import ANONYMOUS
from app.registry.selections import LoadedName, Selection

_MAX_NAMES_IN_ERROR = 8


class ModelSelector:
    """Keeps each caller's loads in storage, as its next call may reach another ingress replica."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def load(self, name: str, by_localai: bool) -> None:
        """Select a name, or raise if the caller cannot be served by it."""
        target, caller = await self._gateway.resolve(Target(name)), current_request().caller
        Status(self._gateway).check_not_failed(target)
        role = self._gateway.describe(target.model).config.role
        is_shared = by_localai or caller.name == ANONYMOUS  # several clients may be this one caller
        model = LoadedName(name, "generator" if role == "router" else role, by_localai, int(is_shared))
        await self._gateway.storage.selections.add(caller.id, model)

    async def free(self, name: str | None) -> Selection:
        """Undo one load, and return what is left."""
        return await self._gateway.storage.selections.free(current_request().caller.id, name)

    async def selection(self) -> Selection:
        return await self._gateway.storage.selections.get(current_request().caller.id)

    async def choose(self, kind: str, named: str | None, identity: str) -> str:
        """Return the model that a call goes to. If the call gives an `identity`, it must be that one."""
        if named:
            if identity not in ("", named):
                raise ModelIdentityMismatch(f"The call names {named[:200]!r}, not {identity[:200]!r}.")
            return named
        if identity:  # use it even if it is not selected, because LocalAI never repeats a load
            try:
                await self._gateway.resolve(Target(identity))
            except ModelNotFound as error:
                raise ModelIdentityMismatch(error.message) from None
            return identity
        if not (models := (await self.selection()).models):
            raise ModelNotLoaded("Model not loaded. Call LoadModel, or name one in the metadata key 'model'.")
        return _latest(models, kind)


def _latest(models: list[LoadedName], kind: str) -> str:
    """Return the latest loaded model of a kind. Raise if LocalAI may mean one that it loaded earlier."""
    if not (fitting := [model for model in models if model.kind == kind]):
        raise InvalidRequest(f"This method needs a model of kind '{kind}'. Loaded: {names(models)}.")
    if any(model.by_localai for model in fitting[:-1]):
        raise ModelNotLoaded(
            f"The call does not say which of {names(fitting)} it is for. Set ModelIdentity or the "
            "metadata key 'model', or call Free until they are gone and load one."
        )
    return fitting[-1].name


def names(models: list[LoadedName]) -> str:
    """List the latest models for a message."""
    return ", ".join(repr(model.name) for model in models[-_MAX_NAMES_IN_ERROR:])
