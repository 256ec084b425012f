"""The checks around the load of any adapter: that its files are the requested ones, and fit the base."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from app.errors import LoadError, RoundhouseError
from app.kernels.memory import trim_heap
from app.messages import AdapterFiles, BaseIdentity
from app.sources import fetch_adapter
from app.sources.adapter_files import check_content
from app.sources.base_identity import describe_change, is_named_base, is_recorded_base

logger = logging.getLogger(__name__)
T = TypeVar("T")


def read_unchanged(files: AdapterFiles, read: Callable[[Path], T]) -> T:
    """Read an adapter's folder. Its files must have the requested digest both before and after."""
    folder = fetch_adapter(files)
    check_content(folder, files)
    try:
        return read(folder)
    except RoundhouseError:
        raise
    except Exception as error:  # untrusted files can raise anything, and must fail only this adapter
        logger.exception("Reading the adapter in %s failed.", folder)
        raise LoadError(f"Cannot read the adapter in {folder}: {error!r}") from error
    finally:
        trim_heap()  # releases the memory of the file's bytes, and of the adapters evicted for this one
        check_content(folder, files)  # they may have been overwritten meanwhile


class BaseCheck:
    """A check that raises if an adapter belongs to another model. `named` is the one in its config."""

    def __init__(self, base: BaseIdentity, named: str | None) -> None:
        self._base, self._named = base, named
        self._is_named = is_named_base(named, base) if named else True
        self._is_recorded_base = cache(partial(is_recorded_base, base=base))
        self.warnings = [] if self._is_named else [f"It fits, but was trained on '{named}'."]

    def __call__(self, files: AdapterFiles) -> None:
        if files.recorded_base and not self._is_recorded_base(files.recorded_base):
            raise LoadError(describe_change(files.base, files.recorded_base, self._base, files.is_pushed))
        if self._is_named is False and not files.ignore_base_mismatch:
            option = "--ignore-base-mismatch" if files.is_pushed else "ignore_base_mismatch: true"
            raise LoadError(
                f"It was trained on '{self._named}', but '{files.base}' is '{self._base.source}'. "
                f"Add it to that model or, to serve it here anyway, give it `{option}`."
            )
