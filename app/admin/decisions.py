"""Reads routers' logged decisions, labels them, and exports them as training examples."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable
from typing import Any

import pydantic_core

from app.admin.service import AdminService, Reply
from app.errors import InvalidRequest, ModelNotFound, NotFound
from app.registry.context import current_request
from app.sources.records import normalize_label

OUT_OF_SCOPE = "out_of_scope"  # in an examples file, that is an empty label
_OUT_OF_SCOPE_SPELLINGS = re.compile(r"(out[\s_-]*of[\s_-]*scope|none of these)?")
_ARRIVAL_WAITS_S = (0, 0.5, 1, 1)  # another ingress replica saves its decisions every second
_EXPORT_PAGE = 500


class Decisions(AdminService):
    async def set_label(self, decision_id: str, given: str | None) -> str | None:
        """Set or remove the label of one of the caller's decisions, and return the label as saved."""
        owner, label = current_request().caller.visible_owner, given and given.strip()
        if given and not label:
            raise InvalidRequest(f"The label is blank. Give a label, '{OUT_OF_SCOPE}', or null.", "label")
        known = [each for name in self._view.config.routers for each in self._labels(name)]
        if label is not None and _means_out_of_scope(label, known):
            label = OUT_OF_SCOPE
        await self._gateway.records.save()
        max_rows = self._view.config.decision_log_rows
        for wait_s in _ARRIVAL_WAITS_S if self._view.ingress_replicas > 1 else (0,):
            await asyncio.sleep(wait_s)
            if await self._registry.storage.decisions.set_feedback(owner, decision_id, label, max_rows):
                return label
        message = f"There is no decision {decision_id!r}. It has left the log, or belongs to another key."
        raise NotFound(message, "decision_id")

    async def page(self, router: str | None, labelled: bool | None, before: str | None, limit: int) -> Reply:
        """Return a page of decisions, newest first, and each router's labels."""
        await self._gateway.records.save()
        rows = await self._registry.storage.decisions.newest(router, labelled, before, limit + 1)
        labels = {name: self._labels(name) for name in self._view.config.routers}
        return {"data": rows[:limit], "labels": labels, "has_more": len(rows) > limit}

    async def export(self, router: str | None) -> AsyncIterator[bytes]:
        """Return a router's labelled decisions as a stream of JSON Lines. The first page is read at once."""
        name, store = self._choose_router(router), self._registry.storage.decisions
        spellings = {normalize_label(label): label for label in self._labels(name)}

        async def lines(rows: list[dict[str, Any]]) -> AsyncIterator[bytes]:
            while rows:
                yield b"".join(_example(row, spellings) for row in rows if row["text"].strip())
                rows = await store.labelled(name, rows[-1]["position"], _EXPORT_PAGE)

        return lines(await store.labelled(name, 0, _EXPORT_PAGE))

    async def clear(self, router: str | None) -> Reply:
        name = self._choose_router(router)
        await self._gateway.records.save()
        return {"router": name, "deleted": await self._registry.storage.decisions.clear(name)}

    def _choose_router(self, name: str | None) -> str:
        """Return `name`, or the only router that has a log."""
        routers = self._view.config.routers
        logging = [each for each, config in routers.items() if config.decision_log]
        if name is None and len(logging) != 1:
            raise InvalidRequest(f"Name a router. Those with a `decision_log` are: {logging}.", "router")
        if name is not None and name not in routers:
            raise ModelNotFound(f"There is no router {name!r}.", "router")
        return name or logging[0]

    def _labels(self, name: str) -> tuple[str, ...]:
        return info.labels if (info := self._view.info(name)) else ()


def _means_out_of_scope(label: str, known: Iterable[str]) -> bool:
    """Whether `label` is a spelling of `out_of_scope`, and not of one of a router's `known` labels."""
    spelling = normalize_label(label)
    if not _OUT_OF_SCOPE_SPELLINGS.fullmatch(spelling):
        return False
    return not spelling or spelling not in map(normalize_label, known)


def _example(row: dict[str, Any], spellings: dict[str, str]) -> bytes:
    """Return a line of an examples file. Each label keeps its first spelling, as training allows only one."""
    given = "" if _means_out_of_scope(row["feedback"], spellings) else row["feedback"]
    label = spellings.setdefault(normalize_label(given), given)
    context = {key: row[key] for key in ("history", "features") if row[key]}
    return pydantic_core.to_json({"text": row["text"], "label": label} | context) + b"\n"
