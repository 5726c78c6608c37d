"""The FastAPI app around loaded models.

All middleware is plain ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from inkstream.language_model import LanguageModel
from inkstream_server.api import (
    anthropic,
    generate,
    openai,
    playground,
    reference,
    status,
    tokenizer,
)
from inkstream_server.http.access import Access
from inkstream_server.http.errors import ErrorBody, handle_errors
from inkstream_server.http.request_log import ID_HEADER, RequestLog
from inkstream_server.http.uploads import JsonUploads
from inkstream_server.serving.catalog import Catalog
from inkstream_server.serving.info import VERSION
from inkstream_server.settings import Settings

ROUTERS = (
    generate.router,
    openai.router,
    anthropic.router,
    tokenizer.router,
    status.router,
    playground.router,
)
DIALECTS = (openai.DIALECT, anthropic.DIALECT)


def create_app(
    models: LanguageModel | Mapping[str, LanguageModel], settings: Settings | None = None
) -> FastAPI:
    """Serve one model, or several by name.

    The caller loads them, so that it can report a failure before anything listens.
    """
    named = models if isinstance(models, Mapping) else {models.name: models}
    settings = settings or Settings()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(Catalog(named, settings)) as app.state.catalog:
            yield

    middleware = [Middleware(Access, settings, playground.FILES), Middleware(JsonUploads, settings)]
    if origins := settings.cors_origins:
        methods, exposed = ["GET", "POST"], ["Retry-After", "X-Should-Retry", ID_HEADER]
        cors = Middleware(CORSMiddleware, origins, methods, ["*"], expose_headers=exposed)
        middleware.insert(0, cors)
    app = FastAPI(
        title="Inkstream",
        version=VERSION,
        lifespan=lifespan,
        middleware=middleware,
        docs_url=None,
        redoc_url=None,
        responses={
            "4XX": {"model": ErrorBody, "description": "The request is refused"},
            503: {"model": ErrorBody, "description": "The server cannot take requests"},
        },
    )
    handle_errors(app)
    for router in ROUTERS:
        app.include_router(router)
    reference.complete_schema(app, next(iter(named)), bool(settings.api_keys))
    routes = list(iter_route_contexts(app.routes))
    app.add_middleware(RequestLog, routes)  # around all the others
    app.state.settings, app.state.dialects = settings, DIALECTS
    app.state.route_names = [
        f"{method} {route.path_format}"
        for route in routes
        if route.include_in_schema
        for method in route.methods or ()
    ]
    return app
