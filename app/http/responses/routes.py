"""The route of OpenAI's Responses API."""

from fastapi import APIRouter, Response

from app.http.inputs import ExitStackDep, FingerprintHeader, GatewayDep
from app.http.responses.request import ResponsesRequest
from app.http.responses.response import ResponsesWriter

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses")
async def create_response(
    body: ResponsesRequest, gateway: GatewayDep, stack: ExitStackDep, pinned: FingerprintHeader = None
) -> Response:
    """Generate a model response. It is not stored."""
    generation = await stack.enter_async_context(gateway.generate(body.to_request(pinned)))
    return await ResponsesWriter(generation, body.echoed_fields()).respond()
