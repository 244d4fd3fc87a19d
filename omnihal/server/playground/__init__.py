"""The page at `/`, for trying the model in a browser."""

from omnihal.server.playground.routes import router

__all__ = ["router"]
