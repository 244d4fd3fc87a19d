"""A client of `WS /v1/audio/speech/stream`."""

import json

from websockets.sync.client import connect


class LiveClient:
    def __init__(self, server):
        url = f"{server.ws_url}/v1/audio/speech/stream"
        self._connection = connect(url, additional_headers=server.headers, max_size=None, max_queue=None)

    def __enter__(self):
        self.socket = self._connection.__enter__()
        return self

    def __exit__(self, *exception):
        self._connection.__exit__(*exception)

    def send(self, kind, **members):
        self.socket.send(json.dumps({"type": kind, **members}))

    def configure(self, **fields):
        self.send("session.config", **fields)
        assert (reply := self.next())["type"] == "session.configured", reply

    def say(self, *pieces):
        for piece in pieces:
            self.send("input.text", text=piece)

    def next(self):
        message = self.socket.recv(60)
        return message if isinstance(message, bytes) else json.loads(message)

    def until(self, kind):
        """The binary frames, and the other messages, up to one of that type."""
        frames, messages = [], []
        while not messages or messages[-1]["type"] != kind:
            message = self.next()
            (frames if isinstance(message, bytes) else messages).append(message)
        return frames, messages
