"""The pauses of generators, which are kept in memory and end by themselves."""

import time

from app.registry.catalog import PauseMode
from app.registry.changes import SetPause


class Pauses:
    """Tracks which generators are paused. Each pause has a time limit, because its trainer may die."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[SetPause, float]] = {}  # by generator, with the time that it ends

    def apply(self, change: SetPause) -> None:
        for name in change.generators:
            self._latest[name] = change, time.monotonic() + change.timeout_s

    def modes(self) -> dict[str, PauseMode]:
        """Return the mode of each pause that is in force."""
        now = time.monotonic()
        return {name: each.mode for name, (each, end) in self._latest.items() if each.mode and now < end}

    def warnings(self) -> list[str]:
        """Return a warning for each generator whose latest pause ran out."""
        paused = self.modes()
        return [
            f"'{name}' resumed by itself, because no /resume came within {each.timeout_s:g} s of /pause."
            for name, (each, _) in self._latest.items()
            if each.mode and name not in paused
        ]
