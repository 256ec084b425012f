"""Keeps web pages of other sites from using the server through a visitor's browser."""

import ipaddress
from fnmatch import fnmatchcase

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.config import Config
from app.config.application import host_name
from app.errors import Forbidden, InvalidRequest, RoundhouseError
from app.http.errors import error_response, route_path
from app.http.guard import OPEN_ROUTES
from app.registry.keys import ApiKeys


class SiteMiddleware:
    """Checks a request's `Host` and `Origin`.

    While no key is required, any page could call the server, or read it by pointing its own name at the
    server's address. So it then answers only localhost and IP addresses, and only its own pages and those of
    `cors_origins`. `allowed_hosts` replaces those hosts, and applies with keys too.
    """

    def __init__(self, app: ASGIApp, config: Config, keys: ApiKeys) -> None:
        self._app, self._keys = app, keys
        self._hosts, self._origins = config.allowed_hosts, config.cors_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_remote = scope["type"] == "http" and "server" in scope  # unlike a batch's line, or a `LocalClient`
        if is_remote and route_path(scope) not in OPEN_ROUTES:  # a probe may use any name
            request = Request(scope)
            try:
                self._check_host(host_name(request.headers.get("Host", "")))
                self._check_origin(request.headers)
            except RoundhouseError as error:
                app = await error_response(request, error)
        await app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        if self._hosts:
            if not any(fnmatchcase(host, pattern) for pattern in self._hosts):
                raise InvalidRequest(f"The host {host[:255]!r} is not in the server's `allowed_hosts`.")
        elif not (self._keys.are_required or _cannot_be_rebound(host)):
            raise InvalidRequest(
                f"A server without keys answers only at localhost or an IP address, not at {host[:255]!r}. "
                "Give it a key, or list its names in `allowed_hosts`."
            )

    def _check_origin(self, headers: Headers) -> None:
        if (origin := headers.get("Origin")) is None or self._keys.are_required:
            return
        # Behind a proxy that rewrites `Host`, only the browser can tell that a page is ours.
        is_own = headers.get("Sec-Fetch-Site") == "same-origin"
        is_own |= origin.partition("://")[2] == headers.get("Host", "-").lower()
        if not (is_own or origin in self._origins or "*" in self._origins):
            raise Forbidden(
                f"A server without keys answers a page of {origin[:255]!r} only if that is in `cors_origins`."
            )


def _cannot_be_rebound(host: str) -> bool:
    """Whether `host` is safe from DNS rebinding. An empty one is, because browsers always send a host."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host in ("", "localhost") or host.endswith(".localhost")
    return True
