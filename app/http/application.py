"""Assembles the HTTP application from each protocol's routes, the guard and the console."""

from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from app.admin.examples import ExampleValues
from app.errors import RoundhouseError
from app.gateway.gateway import Gateway
from app.http.access_log import AccessLogMiddleware
from app.http.admin import aliases, decisions, status, teams, trainers, versions
from app.http.admin import models as admin_models
from app.http.admin import routes as admin
from app.http.anthropic import routes as anthropic
from app.http.batches import files
from app.http.batches import routes as batches
from app.http.console import markdown
from app.http.console.middleware import ConsoleMiddleware
from app.http.console.openapi import with_examples
from app.http.embeddings import classify, cohere, rerank, tei, vectors
from app.http.embeddings import openai as openai_embeddings
from app.http.errors import error_response
from app.http.fair_share import FairShareMiddleware
from app.http.guard import GuardMiddleware
from app.http.openai import models as openai_models
from app.http.openai import routes as openai
from app.http.openai import stored, tokenize
from app.http.responses import routes as responses
from app.http.sites import SiteMiddleware
from app.registry.keys import ApiKeys

_ROUTES = (
    openai,
    responses,
    stored,
    openai_embeddings,
    openai_models,
    anthropic,
    vectors,
    rerank,
    cohere,
    tei,
    classify,
    decisions,
    tokenize,
    files,
    batches,
    status,
    teams,
    versions,
    aliases,
    admin,
    admin_models,
    trainers,
    markdown,
)
_EXPOSED_HEADERS = (
    "Retry-After",
    "Server-Timing",
    "X-Capture-Id",
    "X-Decision-Id",
    "X-Ignored",
    "X-Model-Fingerprint",
    "X-Request-Id",
    "X-Route-Below-Threshold",
    "X-Route-Confidence",
    "X-Route-Fallback",
    "X-Route-Label",
    "X-Steering",
    "X-Truncated",
)


class _Application(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Add CORS and the access log outermost. With `add_middleware`, they would miss a 500 reply."""
        stack = super().build_middleware_stack()
        if origins := self.state.gateway.config.cors_origins:
            stack = CORSMiddleware(
                stack, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
            )
        return AccessLogMiddleware(stack)

    def openapi(self) -> dict[str, Any]:
        """Add examples to the document, and the API key, as FastAPI cannot see that the guard checks one."""
        document, keys = super().openapi(), self.state.keys
        if keys.are_required or keys.admin:
            document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}]
        return with_examples(document, ExampleValues(self.state.gateway).fill_slots())


def create_app(
    gateway: Gateway, api_key: str | None, admin_key: str | None = None, is_exposed: bool = False
) -> FastAPI:
    app = _Application(title="Roundhouse", docs_url=None, redoc_url=None)
    app.state.gateway = gateway
    app.state.keys = ApiKeys(
        api_key,
        admin_key,
        lambda: app.state.gateway.team_keys(),
        lambda: app.state.gateway.has_stale_keys(),
        is_exposed,
    )
    for routes in _ROUTES:
        app.include_router(routes.router)
    for error in (RoundhouseError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error, error_response)
    config = gateway.config
    app.add_middleware(FairShareMiddleware)
    app.add_middleware(GuardMiddleware, keys=app.state.keys, max_mib=config.max_request_mib)
    app.add_middleware(ConsoleMiddleware)
    app.add_middleware(SiteMiddleware, config=config, keys=app.state.keys)
    return app
