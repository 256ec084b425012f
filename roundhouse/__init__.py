"""Roundhouse's public Python names. Importing them works even beside an `app` module of your own."""

from typing import TYPE_CHECKING

from roundhouse._loader import import_from_app

if TYPE_CHECKING:
    from app.client import LocalClient, get_client
    from app.errors import ConfigError, RoundhouseError
else:
    _client, _errors = import_from_app("client"), import_from_app("errors")
    LocalClient, get_client = _client.LocalClient, _client.get_client
    ConfigError, RoundhouseError = _errors.ConfigError, _errors.RoundhouseError

__all__ = ["ConfigError", "LocalClient", "RoundhouseError", "get_client"]
