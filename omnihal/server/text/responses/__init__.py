"""`POST /v1/responses`. The server keeps no state, so each request brings its whole history."""

from omnihal.server.text.responses.route import router

__all__ = ["router"]
