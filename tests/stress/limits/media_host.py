"""A web server on loopback whose files never arrive."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.stress.limits.caps import MIB


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        """/loop redirects to itself, /slow drips, and any other path floods."""
        self.send_response(302 if self.path == "/loop" else 200)
        self.send_header("Location", self.path)
        self.end_headers()
        size, pause = (1, 1) if self.path == "/slow" else (MIB, 0)
        with suppress(ConnectionError):
            while self.path != "/loop":
                self.wfile.write(bytes(size))
                time.sleep(pause)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def start_media_host() -> str:
    """Its address. It lasts as long as the process."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"
