"""The speech routes. All read `fields`, turn them into a call by `translation`, and speak by `synthesis`."""

from fastapi import APIRouter

from omnihal.server.speech import batch, clips, endings, live, voices

router = APIRouter()
for _module in (clips, endings, batch, voices, live):
    router.include_router(_module.router)
