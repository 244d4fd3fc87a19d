"""`/v1/chat/completions` and `/v1/completions`."""

from fastapi import APIRouter

from omnihal.server.text import chat, completions

router = APIRouter()
router.include_router(chat.router)
router.include_router(completions.router)
