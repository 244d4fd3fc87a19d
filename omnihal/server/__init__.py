"""The HTTP and WebSocket server. It needs the `serve` extra; `options` alone imports without it."""
