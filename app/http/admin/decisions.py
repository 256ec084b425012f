"""The routes that read a router's `decision_log`, label its decisions, and export them as examples."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import StringConstraints

from app.admin.decisions import Decisions
from app.http.admin.unknown_input import refuse_unknown_input
from app.http.guard import require_admin
from app.http.inputs import inject
from app.http.replies import Json
from app.protocol.objects import RequestBody

router = APIRouter(tags=["Routing"])
_ADMIN_ONLY = [Depends(require_admin)]
DecisionsDep = Annotated[Decisions, inject(Decisions)]
RouterQuery = Annotated[str | None, Query(alias="router", max_length=128)]


class FeedbackRequest(RequestBody):
    """The right label for a logged decision: any label, `out_of_scope`, or null to take feedback back."""

    decision_id: Annotated[str, StringConstraints(max_length=128)]
    label: Annotated[str, StringConstraints(max_length=256)] | None = None


@router.post("/v1/feedback", dependencies=[Depends(refuse_unknown_input)])
async def give_feedback(body: FeedbackRequest, decisions: DecisionsDep) -> Json:
    """Label the decision that a reply's `X-Decision-Id` names. A key can label only its own decisions."""
    label = await decisions.set_label(body.decision_id, body.label)
    return Json({"decision_id": body.decision_id, "label": label})


@router.get("/v1/decisions", dependencies=_ADMIN_ONLY)
async def list_decisions(
    decisions: DecisionsDep,
    name: RouterQuery = None,
    labelled: bool | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    before: Annotated[str | None, Query(description="The last id of the page before.")] = None,
) -> Json:
    """List logged decisions, newest first, and each router's labels."""
    return Json({"object": "list"} | await decisions.page(name, labelled, before, limit))


@router.get("/v1/decisions/export", dependencies=_ADMIN_ONLY)
async def export_decisions(decisions: DecisionsDep, name: RouterQuery = None) -> Response:
    """Return a router's labelled decisions as JSON Lines, which `roundhouse train-router` reads."""
    return StreamingResponse(await decisions.export(name), media_type="application/jsonl")


@router.delete("/v1/decisions", dependencies=_ADMIN_ONLY)
async def clear_decisions(decisions: DecisionsDep, name: RouterQuery = None) -> Json:
    """Delete a router's logged decisions, with their labels."""
    return Json(await decisions.clear(name))
