"""The routes of the HTTP server."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from moeforge.runtime.engine import Engine
from moeforge.runtime.sampling import warm_up
from moeforge.serving.access import check_access
from moeforge.serving.bodies import ChatBody, CompletionBody
from moeforge.serving.choices import Planner
from moeforge.serving.errors import ApiError
from moeforge.serving.options import Options
from moeforge.serving.replies import ChatReply, CompletionReply
from moeforge.serving.service import Endpoint, Service


def create_app(engine: Engine, options: Options) -> FastAPI:
    """Steps the engine from its start-up to its shutdown. `app.state.service` is its `Service`."""
    warm_up()
    service, planner = Service(engine, options), Planner(engine, options)
    completions = Endpoint(service, CompletionBody, planner.completion, CompletionReply)
    chats = Endpoint(service, ChatBody, planner.chat, ChatReply)
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moeforge",
        "max_model_len": engine.context,
    }

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with service.text_threads:
            service.worker.start()
            try:
                yield
            finally:
                service.worker.stop()

    async def guard(request: Request) -> None:
        check_access(request.headers, options)

    app = FastAPI(
        routes=[
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", chats, methods=["POST"]),
        ],
        lifespan=lifespan,
        exception_handlers=dict.fromkeys((ApiError, HTTPException), _error_response),
        openapi_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    @app.get("/health")
    async def health() -> Any:
        service.worker.expect_healthy()
        return {"status": "ok"}

    @app.get("/v1/models", dependencies=[Depends(guard)])
    async def models() -> Any:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name}", dependencies=[Depends(guard)])
    async def model(name: str) -> Any:
        service.expect_model(name)
        return card

    @app.get("/metrics", dependencies=[Depends(guard)])
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/completions and /v1/chat/completions, and GET /v1/models, /health and /metrics"
        body = ApiError(error.status_code, f"{error.detail}. This server has {routes}.").body
        return JSONResponse(body, error.status_code, error.headers)
    assert isinstance(error, ApiError)
    return JSONResponse(error.body, error.status, error.headers)
