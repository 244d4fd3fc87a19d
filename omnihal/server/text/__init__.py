"""The routes of a model that writes text."""

from fastapi import APIRouter

from omnihal.server.text import chat, completions, responses, tokenizing

router = APIRouter()
router.include_router(chat.router)
router.include_router(completions.router)
router.include_router(responses.router)
router.include_router(tokenizing.router)
