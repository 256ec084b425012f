"""The routes of OpenAI's Batch API. A batch is visible only to its own key and the admin."""

import time
import uuid
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Query
from pydantic import Field, StringConstraints

from app.errors import InvalidRequest
from app.http.batches.files import page
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.protocol.objects import RequestBody, RequestObject
from app.registry.batches.input_file import route_of
from app.registry.batches.records import BatchJob, Status
from app.registry.context import current_request

router = APIRouter(tags=["Batches"])
ENDPOINTS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank", "/classify"),
)
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
Text = Annotated[str, StringConstraints(max_length=512)]


class Expiry(RequestObject):
    """How long a batch's result files are kept."""

    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(gt=0, lt=10**9)]


class CreateBatchRequest(RequestBody):
    """A file of requests to one endpoint. Those that are unanswered after the window expire."""

    input_file_id: Text
    endpoint: Text
    completion_window: Annotated[str, StringConstraints(pattern=r"^[1-9][0-9]{0,3}[smhd]$")] = "24h"
    metadata: Annotated[dict[Text, Text], Field(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


@router.post("/v1/batches")
async def create_batch(body: CreateBatchRequest, gateway: GatewayDep) -> Json:
    """Start a batch. Its requests run on whatever capacity live requests leave."""
    endpoint = next((each for each in ENDPOINTS if route_of(each) == route_of(body.endpoint)), None)
    if endpoint is None:
        raise InvalidRequest(f"'endpoint' must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    caller, now, window = current_request().caller, int(time.time()), body.completion_window
    job = BatchJob(
        id=f"batch_{uuid.uuid4().hex}",
        owner=caller.id,
        caller=caller.name,
        input_file_id=body.input_file_id,
        endpoint=endpoint,
        completion_window=window,
        created_at=now,
        expires_at=now + int(window[:-1]) * _UNIT_S[window[-1]],
        metadata=body.metadata,
        output_ttl_s=body.output_expires_after.seconds if body.output_expires_after else None,
    )
    await gateway.submit(job)
    return Json(_describe(job))


@router.get("/v1/batches")
async def list_batches(
    gateway: GatewayDep, after: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 20
) -> Json:
    """List the caller's batches, newest first."""
    jobs = await gateway.storage.batches.page(current_request().caller.visible_owner, after, limit + 1)
    return page(list(map(_describe, jobs)), limit)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, gateway: GatewayDep) -> Json:
    """Return a batch's status and progress."""
    owner = current_request().caller.visible_owner
    return Json(_describe(await gateway.storage.batches.get(owner, batch_id)))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, gateway: GatewayDep) -> Json:
    """Stop a batch. Its output file has the results so far."""
    owner = current_request().caller.visible_owner
    return Json(_describe(await gateway.storage.batches.cancel(owner, batch_id)))


def _describe(job: BatchJob) -> dict[str, Any]:
    private = {
        "owner",
        "caller",
        "output_ttl_s",
        "entered_at",
        "counts",
        "input_bytes",
        "result_bytes",
        "written",
        "lines_read",
        "error",
    }
    counts = {"completed": job.counts.get("completed", 0), "failed": job.counts.get("failed", 0)}
    code, param = ("invalid_file", "input_file_id") if job.status == "failed" else ("batch_stopped", None)
    errors = [{"code": code, "message": job.error, "param": param, "line": None}]
    return job.model_dump(exclude=private) | {
        "object": "batch",
        "request_counts": {"total": sum(job.counts.values()), **counts},
        "errors": {"object": "list", "data": errors} if job.error else None,
        **{
            f"{status}_at": job.entered_at.get(status)
            for status in get_args(Status)
            if status != "validating"
        },
    }
