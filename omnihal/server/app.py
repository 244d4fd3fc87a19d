"""The ASGI application. It knows nothing of what hosts it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

import omnihal
from omnihal.server import image, operation, playground, realtime, sleep, speech, text, transcription
from omnihal.server.errors import handle_errors
from omnihal.server.gate import Gate
from omnihal.server.server import Server


def create_app(server: Server) -> FastAPI:
    """`create_app(Server(listings, options))`. Its lifespan loads in the background, and closes.

    A host that runs no lifespan calls `server.load()` and `server.close()` itself.
    """

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        server.load()
        try:
            yield
        finally:
            await asyncio.to_thread(server.close)

    # FastAPI's documentation pages load their scripts from another site.
    app = FastAPI(
        title="omnihal", version=omnihal.__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.server = server
    # A first chunk of speech plays for 80 ms. Text that is held up only comes in larger pieces.
    burst = 4 if "speech" in server.kinds else 64
    app.add_middleware(Gate, options=server.options, budget=server.budget, burst=burst)
    if origins := server.options.allowed_origins:  # Outside the gate, since a preflight brings no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    handle_errors(app)
    # A request tries each route in turn, so the model's own come first.
    routers = {
        "speech": speech.router,
        "text": text.router,
        "image": image.router,
        "transcription": transcription.router,
    }
    for kind in sorted(routers, key=lambda kind: kind not in server.kinds):
        app.include_router(routers[kind])
    app.include_router(realtime.router)
    app.include_router(operation.router)
    app.include_router(sleep.router)
    app.include_router(playground.router)
    return app
