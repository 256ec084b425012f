"""Reads routers' logged decisions, labels them, and exports them as training examples."""

import re
from collections.abc import AsyncIterator, Iterable

from app.admin.captures import CaptureService
from app.admin.service import Reply
from app.errors import InvalidRequest, ModelNotFound
from app.registry.captures import CaptureQuery, StoredCapture
from app.sources.records import normalize_label

OUT_OF_SCOPE = "out_of_scope"  # in an examples file, that is an empty label
_OUT_OF_SCOPE_SPELLINGS = re.compile(r"(out[\s_-]*of[\s_-]*scope|none of these)?")


class Decisions(CaptureService):
    kind = "decision"

    async def set_label(self, decision_id: str, given: str | None) -> str | None:
        """Set or remove the label of one of the caller's decisions, and return the label as saved."""
        label = given and given.strip()
        if given and not label:
            raise InvalidRequest(f"The label is blank. Give a label, '{OUT_OF_SCOPE}', or null.", "label")
        known = [each for name in self._view.config.routers for each in self._labels(name)]
        if label is not None and _means_out_of_scope(label, known):
            label = OUT_OF_SCOPE
        decision = await self._find(decision_id)
        router = self._view.config.routers.get(decision.name)
        feedback = None if label is None else {"label": label}
        await self._set_feedback(decision, feedback, router.decision_log if router else None)
        return label

    async def page(self, router: str | None, labelled: bool | None, before: str | None, limit: int) -> Reply:
        """Return a page of decisions, newest first, and each router's labels."""
        query = CaptureQuery(self.kind, name=router, reviewed=labelled)
        page, has_more = await (await self._store()).page(query, limit, before)
        labels = {name: self._labels(name) for name in self._view.config.routers}
        return {"data": list(map(_describe, page)), "labels": labels, "has_more": has_more}

    async def export(self, router: str | None) -> AsyncIterator[bytes]:
        """Return a router's labelled decisions as a stream of JSON Lines."""
        name = self._choose_router(router)
        spellings = {normalize_label(label): label for label in self._labels(name)}
        query = CaptureQuery(self.kind, name=name, reviewed=True)
        return await self._export(query, lambda decision: _example(decision, spellings))

    async def clear(self, router: str | None) -> Reply:
        name = self._choose_router(router)
        return {"router": name, "deleted": await self._clear(CaptureQuery(self.kind, name=name))}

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


def _describe(decision: StoredCapture) -> Reply:
    origin = {"id": decision.id, "router": decision.name, "created": decision.created}
    label = decision.feedback and decision.feedback["label"]
    return origin | {"text": decision.input["text"], **decision.output, "feedback": label}


def _example(decision: StoredCapture, spellings: dict[str, str]) -> Reply | None:
    """Return a row of an examples file. Each label keeps its first spelling, as training allows only one."""
    if not (decision.feedback and (text := decision.input["text"]).strip()):
        return None
    given = "" if _means_out_of_scope(decision.feedback["label"], spellings) else decision.feedback["label"]
    context = {key: decision.input[key] for key in ("history", "features") if decision.input[key]}
    return {"text": text, "label": spellings.setdefault(normalize_label(given), given)} | context
