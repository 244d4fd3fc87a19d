"""The image routes, and what chat shares with them. All read `fields`, and draw by `drawing`."""

from omnihal.server.image.routes import router

__all__ = ["router"]
