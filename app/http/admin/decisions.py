"""The routes that read a router's `decision_log`, label its decisions, and export them as examples."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any

import pydantic_core
from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import StringConstraints

from app.errors import InvalidRequest, ModelNotFound, NotFound
from app.gateway.gateway import Gateway
from app.http.admin.unknown_input import refuse_unknown_input
from app.http.guard import require_admin
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.protocol.objects import RequestBody
from app.registry.context import current_request
from app.sources.records import normalize_label

router = APIRouter(tags=["Routing"])
_ADMIN_ONLY = [Depends(require_admin)]
OUT_OF_SCOPE = "out_of_scope"  # in an examples file, that is an empty label
_OUT_OF_SCOPE_SPELLINGS = re.compile(r"(out[\s_-]*of[\s_-]*scope|none of these)?")
_ARRIVAL_WAITS_S = (0, 0.5, 1, 1)  # another ingress replica saves its decisions every second
_EXPORT_PAGE = 500
RouterQuery = Annotated[str | None, Query(alias="router", max_length=128)]


class FeedbackRequest(RequestBody):
    """The right label for a logged decision: any label, `out_of_scope`, or null to take feedback back."""

    decision_id: Annotated[str, StringConstraints(max_length=128)]
    label: Annotated[str, StringConstraints(max_length=256)] | None = None


@router.post("/v1/feedback", dependencies=[Depends(refuse_unknown_input)])
async def give_feedback(body: FeedbackRequest, gateway: GatewayDep) -> Json:
    """Label the decision that a reply's `X-Decision-Id` names. A key can label only its own decisions."""
    owner, label = current_request().caller.visible_owner, body.label and body.label.strip()
    if body.label and not label:
        raise InvalidRequest(f"The label is blank. Give a label, '{OUT_OF_SCOPE}', or null.", "label")
    known = [each for name in gateway.config.routers for each in _labels(gateway, name)]
    if label is not None and _means_out_of_scope(label, known):
        label = OUT_OF_SCOPE
    await gateway.records.save()
    max_rows = gateway.config.decision_log_rows
    for wait_s in _ARRIVAL_WAITS_S if gateway.view.ingress_replicas > 1 else (0,):
        await asyncio.sleep(wait_s)
        if await gateway.registry.storage.decisions.set_feedback(owner, body.decision_id, label, max_rows):
            return Json({"decision_id": body.decision_id, "label": label})
    message = f"There is no decision {body.decision_id!r}. It has left the log, or belongs to another key."
    raise NotFound(message, "decision_id")


@router.get("/v1/decisions", dependencies=_ADMIN_ONLY)
async def list_decisions(
    gateway: GatewayDep,
    name: RouterQuery = None,
    labelled: bool | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    before: Annotated[str | None, Query(description="The last id of the page before.")] = None,
) -> Json:
    """List logged decisions, newest first, and each router's labels."""
    await gateway.records.save()
    rows = await gateway.registry.storage.decisions.newest(name, labelled, before, limit + 1)
    labels = {each: _labels(gateway, each) for each in gateway.config.routers}
    return Json({"object": "list", "data": rows[:limit], "labels": labels, "has_more": len(rows) > limit})


@router.get("/v1/decisions/export", dependencies=_ADMIN_ONLY)
async def export_decisions(gateway: GatewayDep, name: RouterQuery = None) -> Response:
    """Return a router's labelled decisions as JSON Lines, which `roundhouse train-router` reads."""
    name = _choose_router(gateway, name)
    first = await gateway.registry.storage.decisions.labelled(name, 0, _EXPORT_PAGE)
    spellings = {normalize_label(label): label for label in _labels(gateway, name)}

    async def lines(rows: list[dict[str, Any]]) -> AsyncIterator[bytes]:
        while rows:
            yield b"".join(_example(row, spellings) for row in rows if row["text"].strip())
            rows = await gateway.registry.storage.decisions.labelled(name, rows[-1]["position"], _EXPORT_PAGE)

    return StreamingResponse(lines(first), media_type="application/jsonl")


@router.delete("/v1/decisions", dependencies=_ADMIN_ONLY)
async def clear_decisions(gateway: GatewayDep, name: RouterQuery = None) -> Json:
    """Delete a router's logged decisions, with their labels."""
    name = _choose_router(gateway, name)
    await gateway.records.save()
    return Json({"router": name, "deleted": await gateway.registry.storage.decisions.clear(name)})


def _choose_router(gateway: Gateway, name: str | None) -> str:
    """Return `name`, or the only router that has a log."""
    routers = gateway.config.routers
    logging = [each for each, config in routers.items() if config.decision_log]
    if name is None and len(logging) != 1:
        raise InvalidRequest(f"Name a router. Those with a `decision_log` are: {logging}.", "router")
    if name is not None and name not in routers:
        raise ModelNotFound(f"There is no router {name!r}.", "router")
    return name or logging[0]


def _labels(gateway: Gateway, name: str) -> tuple[str, ...]:
    return info.labels if (info := gateway.view.info(name)) else ()


def _means_out_of_scope(label: str, known: Iterable[str]) -> bool:
    """Whether it is a spelling of `out_of_scope`, and not of one of a router's `known` labels."""
    spelling = normalize_label(label)
    if not _OUT_OF_SCOPE_SPELLINGS.fullmatch(spelling):
        return False
    return not spelling or spelling not in map(normalize_label, known)


def _example(row: dict[str, Any], spellings: dict[str, str]) -> bytes:
    """Return a line of an examples file, which may not have a label in two spellings."""
    given = "" if _means_out_of_scope(row["feedback"], spellings) else row["feedback"]
    label = spellings.setdefault(normalize_label(given), given)
    context = {key: row[key] for key in ("history", "features") if row[key]}
    return pydantic_core.to_json({"text": row["text"], "label": label} | context) + b"\n"
