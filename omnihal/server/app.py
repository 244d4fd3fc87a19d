"""The ASGI application. It knows nothing of what hosts it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

import omnihal
from omnihal.server import image, operation, playground, sleep, speech, text
from omnihal.server.errors import handle_errors
from omnihal.server.gate import Gate
from omnihal.server.service import Service


def create_app(service: Service) -> FastAPI:
    """`create_app(Service(plan, options))`. Its lifespan loads the model in the background, and closes it.

    A host that runs no lifespan calls `service.load()` and `service.close()` itself.
    """

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.load()
        try:
            yield
        finally:
            await asyncio.to_thread(service.close)

    # FastAPI's documentation pages load their scripts from another site.
    app = FastAPI(
        title="omnihal", version=omnihal.__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.service = service
    app.add_middleware(Gate, options=service.options, budget=service.budget)
    handle_errors(app)
    app.include_router(operation.router)
    app.include_router(sleep.router)
    app.include_router(speech.router)
    app.include_router(text.router)
    app.include_router(image.router)
    app.include_router(playground.router)
    return app
