"""The fixes, by the part of the source that holds them."""

from ci.reversions.fixes import engine, inputs, platforms, server, speech

FIXES = tuple(
    sorted(
        (*engine.FIXES, *inputs.FIXES, *platforms.FIXES, *server.FIXES, *speech.FIXES),
        key=lambda fix: fix.kind,
    )
)
