"""The HTTP application: every route, behind the guard."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from app.api import failures
from app.api.gateway import Gateway
from app.api.guard import Guard
from app.api.keys import Keys
from app.api.routes import (
    admin,
    anthropic,
    classify,
    completions,
    openai_embeddings,
    openai_models,
    rerank,
    responses,
    status,
    tokens,
    vectors,
)
from app.errors import RoundhouseError

_ROUTES = (
    completions,
    responses,
    openai_embeddings,
    openai_models,
    anthropic,
    vectors,
    rerank,
    classify,
    tokens,
    status,
    admin,
)


def create_app(gateway: Gateway, api_key: str | None, admin_key: str | None = None) -> FastAPI:
    app = FastAPI(title="Roundhouse", redoc_url=None)
    app.state.gateway, app.state.keys = gateway, Keys(api_key, admin_key)
    for routes in _ROUTES:
        app.include_router(routes.router)
    for error in (RoundhouseError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error, failures.respond)
    app.add_middleware(Guard, keys=app.state.keys, max_mib=gateway.config.max_request_mib)
    return app
