"""The routes and the metrics that clients and dashboards rely on. One may be added, and none removed."""

import re

import pytest

pytest.importorskip("fastapi")

from omnihal.server.realtime import route as realtime
from omnihal.server.speech import live

ROUTES = """
    GET /health  GET /ready  GET /metrics  GET /v1/models  GET /v1/models/{model}
    GET /is_sleeping  POST /sleep  POST /wake_up  POST /v1/omni/sleep  POST /v1/omni/wakeup
    POST /v1/chat/completions  POST /v1/completions  POST /v1/images/generations  POST /v1/images/edits
    POST /v1/responses  POST /tokenize  POST /detokenize
    POST /v1/audio/speech  GET /v1/audio/speech/{request_id}  POST /v1/audio/speech/batch
    GET /v1/audio/models  GET /v1/audio/voices  POST /v1/audio/voices  DELETE /v1/audio/voices/{name}
    POST /v1/audio/transcriptions  POST /v1/audio/translations
    WS /v1/audio/speech/stream  WS /v1/realtime
"""
METRICS = {
    "gauge": """
        ready asleep requests_admitted requests_running requests_waiting free_pages total_pages fallbacks
    """,
    "counter": """
        requests_total requests_rejected_total underruns_total worker_restarts_total graph_replays_total
        eager_decode_steps_total preemptions_total cached_tokens_total prompt_tokens_total
        generated_tokens_total drafted_tokens_total accepted_tokens_total restored_tokens_total
    """,
    "histogram": "first_output_seconds request_seconds inter_token_seconds",
}
LABELS = {"outcome": "completed cancelled invalid failed", "reason": "queue_full not_ready"}


def pairs(table):
    return {(name, kind) for kind, names in table.items() for name in names.split()}


def test_the_routes(custom_voice_server):
    paths = custom_voice_server.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    routes |= {f"WS {route.path}" for module in (live, realtime) for route in module.router.routes}
    assert routes == set(re.findall(r"\w+ /\S+", ROUTES))


def test_the_metrics(custom_voice_server):
    text = custom_voice_server.http.get("/metrics").text
    # prometheus_client adds a `_created` of its own to each counter and histogram.
    assert set(re.findall(r"^# TYPE omnihal_(\w+)(?<!_created) (\w+)", text, re.M)) == pairs(METRICS)
    assert {(value, name) for name, value in re.findall(r'\{(?!le=)(\w+)="(\w+)"', text)} == pairs(LABELS)
