"""Imports Roundhouse's `app` package, under another name if the user's program has its own `app`.

Released configs name `app.main:build`, so the package cannot be renamed. The user's `app` is never imported,
hidden or replaced.
"""

import builtins
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_ALIAS = "_roundhouse_app"
_PACKAGE_FILE = Path(__file__).resolve().parent.parent / "app" / "__init__.py"


def import_from_app(module: str) -> ModuleType:
    """Import a module of our `app` package, such as `client`."""
    spec = find_spec("app")
    if spec and spec.origin and Path(spec.origin).resolve() == _PACKAGE_FILE:
        return importlib.import_module(f"app.{module}")
    if _AliasFinder not in sys.meta_path:
        sys.meta_path.insert(0, _AliasFinder)
    return importlib.import_module(f"{_ALIAS}.{module}")


class _AliasFinder:
    """Finds our package and its modules under the alias."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _ALIAS:
            return None
        spec = PathFinder.find_spec(name, path) if path else spec_from_file_location(name, _PACKAGE_FILE)
        if spec and spec.origin:
            spec.loader = _AliasLoader(name, spec.origin)
        return spec


class _AliasLoader(SourceFileLoader):
    """Gives a module its own `__import__`, so that its `import app...` statements use the alias."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_with_alias}
        super().exec_module(module)


def _import_with_alias(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    if name.partition(".")[0] == "app":
        name = _ALIAS + name.removeprefix("app")
    return builtins.__import__(name, *args, **kwargs)
