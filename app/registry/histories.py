"""The rules for one name's versions: how they are numbered, promoted, rolled back and pruned."""

from collections.abc import Mapping
from dataclasses import replace

from app.errors import InvalidRequest, NotFound
from app.registry.catalog import History, Version
from app.registry.changes import PruneVersions

_MAX_PREVIOUS = 100


def number_of(history: History, version: Version) -> int | None:
    """Return the number of the version with the same files and settings, if there is one."""
    return next((number for number, each in history.versions.items() if each == version), None)


def promote(history: History, number: int) -> None:
    """Make a version current, so that a rollback returns to the one that was."""
    if history.current is not None and history.current != number:
        earlier = [each for each in history.previous if each != number]
        history.previous = [*earlier, history.current][-_MAX_PREVIOUS:]
    history.current = number


def withdraw(history: History) -> None:
    """Leave no version current, and forget the original. A rollback returns to the last pushed one."""
    history.previous = [number for number in (*history.previous, history.current) if number]
    history.current = None


def roll_back(name: str, history: History) -> None:
    """Return to the version before the current one. Doing so again goes further back."""
    if not history.previous:
        raise InvalidRequest(f"No other version of '{name}' was current before. Name a version.", "version")
    history.current = history.previous.pop()


def check_exists(name: str, history: History, number: int, param: str) -> None:
    """Raise unless a version was pushed and is still there."""
    if number not in history.versions:
        numbers = ", ".join(map(str, history.versions)) or "none"
        raise NotFound(f"'{name}' has no pushed version {number}. It has: {numbers}.", param)


def ignore_base_mismatch(name: str, history: History, number: int) -> None:
    """Forget a version's base model. The generator's present one is recorded when the state is saved."""
    check_exists(name, history, number, "version")
    history.versions[number] = replace(
        history.versions[number], ignore_base_mismatch=True, recorded_base=None
    )


def prune(history: History, change: PruneVersions, uses: Mapping[str, str]) -> None:
    """Delete versions. `uses` says what needs a name, such as "a target of 'prod'".

    The version that a rollback goes to is deleted only if the change names it.
    """
    name = change.name
    reasons: dict[int | None, str] = {n: use for n in history.versions if (use := uses.get(f"{name}@{n}"))}
    reasons[history.current] = "the current version"
    for number in change.numbers:
        check_exists(name, history, number, "versions")
        if number in reasons:
            raise InvalidRequest(f"'{name}@{number}' is {reasons[number]}. Change that first.", "versions")
    older = set(sorted(history.versions, reverse=True)[change.keep :]) - set(history.previous[-1:])
    pruned = set(change.numbers or older) - reasons.keys()
    history.versions = {number: each for number, each in history.versions.items() if number not in pruned}
    history.previous = [number for number in history.previous if number not in pruned]
