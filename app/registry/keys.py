"""API keys: who is calling, what they may use, and who may change the server."""

import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from app.config import Config, unversioned
from app.errors import InvalidApiKey, LoadError, ModelNotAllowed, ModelUnavailable
from app.registry.catalog import TeamKey

# The names in the usage figures of callers who have no team key.
ADMIN, API, ANONYMOUS = RESERVED_NAMES = ("admin", "api", "anonymous")
# An ingress replica that has not heard from the registry for this long may have missed a revocation.
# A registry that is lost is replaced in less time, even with its node.
STALE_AFTER_S = 60
_MAX_NAMES_IN_ERROR = 50


@dataclass(frozen=True)
class Caller:
    """Whoever sent a request."""

    name: str = ANONYMOUS
    key: TeamKey | None = None

    @property
    def id(self) -> str:
        """The owner id of what the caller stores. Anonymous callers share that of `ROUNDHOUSE_API_KEY`."""
        return self.key.digest if self.key else ADMIN if self.is_admin else API

    @property
    def visible_owner(self) -> str | None:
        """The owner whose files, jobs and decisions the caller may see, or None if it may see all."""
        return None if self.is_admin else self.id

    @property
    def is_admin(self) -> bool:
        return self.name == ADMIN

    def may_use(self, model: str) -> bool:
        """Whether the caller may ask for a name. An adapter's name covers all its versions."""
        allowed = self.key.models if self.key else None
        return allowed is None or model in allowed or unversioned(model) in allowed

    def check_may_use(self, model: str) -> None:
        if self.key and not self.may_use(model):
            listed = ", ".join((self.key.models or ["no model"])[:_MAX_NAMES_IN_ERROR])
            raise ModelNotAllowed(
                f"The key '{self.name}' may not use {model[:200]!r}. It may use: {listed}.", "model"
            )


def new_secret() -> str:
    return f"rh-{secrets.token_hex(24)}"


def key_digest(secret: bytes) -> str:
    """Hash a team's key. It is random and long, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(secret).hexdigest()


@dataclass(frozen=True)
class ApiKeys:
    """The server's keys: two from its environment, and the teams' in the catalog."""

    api: str | None = None
    admin: str | None = None  # it also allows everything that the API key does
    team_keys: Callable[[], Mapping[str, TeamKey]] = dict  # by digest
    is_stale: Callable[[], bool] = bool  # whether `team_keys` may lack a revocation
    is_exposed: bool = False  # if so, a key is required even while there is no team's key

    @property
    def are_required(self) -> bool:
        return bool(self.api or self.is_exposed or self.team_keys())

    def authenticate(self, offered: Sequence[bytes]) -> Caller:
        """Return the caller that one of a request's keys stands for, or raise if a key is needed."""
        if _matches(offered, self.admin):
            return Caller(ADMIN)
        if _matches(offered, self.api):
            return Caller(API)
        if not self.are_required:
            return Caller()
        for key in filter(None, map(self.team_keys().get, map(key_digest, offered))):
            check_not_revoked(key, self.team_keys())
            if self.is_stale():
                raise ModelUnavailable(
                    f"The key '{key.name}' cannot be checked, because this replica has not heard from the "
                    f"registry for over {STALE_AFTER_S} s. Send the request again."
                )
            return Caller(key.name, key)
        raise InvalidApiKey(
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
        )

    def check_admin(self, caller: Caller) -> None:
        if not self.admin:
            raise InvalidApiKey(
                "Routes that change the server are off. Start it with ROUNDHOUSE_ADMIN_KEY set.",
                "admin_disabled",
            )
        if not caller.is_admin:
            raise InvalidApiKey(
                "This route needs the admin key. Send it as 'Authorization: Bearer KEY'.",
                "admin_key_required",
            )


def environment_keys(variables: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Return the API key and the admin key. A blank variable is no key."""
    api, admin = (variables.get(name, "").strip() for name in ("ROUNDHOUSE_API_KEY", "ROUNDHOUSE_ADMIN_KEY"))
    return api or None, admin or None


def check_exposure(config: Config, host: str | None, has_key: bool) -> bool:
    """Return whether a server on `host` must always require a key. Raise if it must, and has none."""
    is_exposed = not (config.allow_anonymous or _is_loopback(host))
    if is_exposed and not has_key:
        raise LoadError(
            f"The server has no key, so on {host or 'every interface'} anyone could use it. "
            "Set ROUNDHOUSE_API_KEY to a secret that is not empty, or listen on 127.0.0.1 with --host or "
            "`http_options.host`. To open it to all, give --allow-anonymous or `args.allow_anonymous: true`."
        )
    return is_exposed


def _is_loopback(host: str | None) -> bool:
    try:
        addresses = socket.getaddrinfo(host or "0.0.0.0", None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)


def check_not_revoked(key: TeamKey, keys: Mapping[str, TeamKey]) -> None:
    """Raise unless the catalog's `keys` still allow `key`."""
    if key.digest not in keys or keys[key.digest].revoked:
        raise InvalidApiKey(f"The key '{key.name}' has been revoked.", "revoked_key")


def _matches(offered: Sequence[bytes], key: str | None) -> bool:
    """Compare every offered key, so that the time taken gives nothing away."""
    return bool(key and sum(secrets.compare_digest(given, key.encode()) for given in offered))
