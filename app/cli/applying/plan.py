"""Compares an application with a running server, and lists the steps that make the server match it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from app.cli.applying.application import Application
from app.cli.applying.steps import DEPENDENCY, Step
from app.cli.connection import Connection
from app.config import unversioned
from app.config.spec import ModelSpec, differences
from app.errors import ConfigError, RemoteError

_ABSENT = "absent"  # the etag of a name that the server does not have


class Plan:
    """The steps to take, each model's checked by the server, and notes on what they leave different.

    An alias that is not in the file may be someone's canary, so it is removed only with `prune`.
    """

    def __init__(self, server: Connection, application: Application, prune: bool) -> None:
        self._server, self._application, self._config = server, application, application.config
        running = server.request("GET", "/v1/config")
        self._models: dict[str, Any] = running["models"]
        self._aliases = {alias["name"]: alias for alias in server.request("GET", "/v1/aliases")["data"]}
        status = server.status()["models"]
        # The models to remove, with every adapter that they serve.
        self._removed = {
            name: list(status.get(name, {}).get("adapters", ()))
            for name in self._models
            if name not in self._config.models
        }
        self._lost = self._lost_names()
        extra_aliases = [name for name in self._aliases if name not in self._config.aliases]
        kept_aliases = [] if prune else extra_aliases
        self._check_can_keep(kept_aliases)

        steps = [*self._model_steps(), *self._alias_steps()]
        # A router may send to an alias, and an alias to any other model.
        routers = [name for name in self._removed if self._models[name]["config"]["kind"] == "router"]
        steps += map(self._model_removal, routers)
        steps += [self._alias_removal(name) for name in extra_aliases if prune]
        steps += [self._model_removal(name) for name in self._removed if name not in routers]
        # An alias that takes over a name goes last, when that name is free.
        self.steps = sorted(steps, key=lambda step: step.kind == "alias" and step.name in self._lost)
        self.notes = list(self._notes(running["settings"], kept_aliases))

    def _lost_names(self) -> set[str]:
        """Return the names of the server's models and adapters that the steps take away."""
        listed = [name for model in self._models.values() for name in model["config"].get("adapters", ())]
        return set(listed).union(self._removed, *self._removed.values()) - self._config.owners.keys()

    def _check_can_keep(self, aliases: list[str]) -> None:
        for name in aliases:
            lost = {unversioned(target) for target in self._weights(name)} & self._lost
            if lost or name in self._config.owners:
                cause = f"sends to '{min(lost)}', which it removes" if lost else "has a name that it needs"
                raise ConfigError(
                    f"Nothing was changed. The alias '{name}' is not in the file, and {cause}. "
                    "Change that alias, or add --prune to remove it."
                )

    def _model_steps(self) -> Iterator[Step]:
        problems = []
        for name, body in self._application.bodies.items():
            etag = self._models[name]["etag"] if name in self._models else _ABSENT
            step = Step("update" if name in self._models else "add", "model", name, etag, body)
            try:
                preview = step.send(self._server, dry_run=True)
            except RemoteError as error:
                if error.status >= 500:
                    raise
                if error.code == DEPENDENCY:
                    yield from self._dependent_steps(step)
                else:
                    problems.append(f"{name}: {error.message}")
                continue
            if preview["action"] != "unchanged":
                verb = "reload" if preview["action"] == "replaced" else step.verb
                yield replace(step, verb=verb, details=_describe(preview["changes"]))
        if problems:
            raise ConfigError("\n  ".join(["Nothing was changed, because the server refuses:", *problems]))

    def _dependent_steps(self, step: Step) -> list[Step]:
        """Return the steps of a change that the server cannot preview, because it needs another one first.

        A generator gets its new adapters before it loses its old ones, so that routes can move in between.
        """
        options = self._application.bodies[step.name]["deployment"]
        before = self._models[step.name]["config"] if step.name in self._models else {}
        after = ModelSpec(self._config.models[step.name], options).body
        old, new = before.get("adapters", {}), after.get("adapters", {})
        if not (new.keys() - old.keys() and old.keys() - new.keys()):
            return [replace(step, details=_describe(differences(before, after)))]
        both = after | {"adapters": old | new}
        return [
            replace(step, body=both, details=_describe(differences(before, both))),
            replace(step, etag=None, details=_describe(differences(both, after))),
        ]

    def _alias_steps(self) -> Iterator[Step]:
        for name, weights in self._config.aliases.items():
            if (present := self._aliases.get(name)) is None:
                details = [_difference("targets", None, weights)]
                yield Step("add", "alias", name, _ABSENT, {"targets": weights}, details)
            elif self._weights(name) != weights:
                details = [_difference("targets", self._weights(name), weights)]
                yield Step("update", "alias", name, present["etag"], {"targets": weights}, details)

    def _weights(self, alias: str) -> dict[str, float]:
        return {target["model"]: target["weight"] for target in self._aliases[alias]["targets"]}

    def _alias_removal(self, name: str) -> Step:
        return Step("remove", "alias", name, self._aliases[name]["etag"])

    def _model_removal(self, name: str) -> Step:
        model, adapters = self._models[name], self._removed[name]
        details = [f"with its adapters {', '.join(adapters)}"] if adapters else []
        details += ["it was added or changed on the running server"] if model["origin"] == "live" else []
        return Step("remove", "model", name, model["etag"], details=details)

    def _notes(self, settings: dict[str, Any], kept_aliases: list[str]) -> Iterator[str]:
        if kept_aliases:
            yield f"Aliases that are not in the file stay, unless you add --prune: {', '.join(kept_aliases)}"
        # A key that the file leaves out may come from a flag, so it is not compared.
        given = self._config.model_dump(mode="json", include=self._config.model_fields_set & settings.keys())
        for key, value in given.items():
            if not _is_same_setting(key, settings[key], value):
                yield f"Needs a restart: {_difference(f'args.{key}', settings[key], value)}"
        for name in self._application.fixed_deployments:
            yield f"Not compared: the deployment '{name}'. A change to it needs a restart."
        for name in self._application.others:
            yield f"Not compared: the application '{name}'. Apply it with its own --url."


def _is_same_setting(key: str, running: Any, given: Any) -> bool:
    """Compare a setting. A server chooses a `state_dir` if none is given, and makes it absolute."""
    if key == "state_dir" and running:
        below = re.sub(r"^(~[^/]*|\.\.?)(/\.\.)*(/|$)", "", os.path.normpath(given or "."))
        return os.path.normpath(str(running)).endswith(below)
    return bool(running == given)


def _describe(changes: Mapping[str, Any]) -> list[str]:
    return [_difference(key, *values) for key, values in changes.items()]


def _difference(key: str, old: Any, new: Any) -> str:
    before, after = (
        "not set" if each is None else json.dumps(each, ensure_ascii=False) for each in (old, new)
    )
    return f"{key}: {after}" if old is None else f"{key}: {before} -> {after}"
