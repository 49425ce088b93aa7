"""A web server on loopback that misbehaves on request, and records what it receives."""

import collections
import contextlib
import http.server
import mimetypes
import re
import threading
import time
from dataclasses import dataclass

_CONTENT_TYPES = {"m3u8": "application/vnd.apple.mpegurl", "ts": "video/mp2t", "mpd": "application/dash+xml"}


@dataclass(frozen=True)
class Received:
    path: str
    time: float
    headers: dict


@dataclass(frozen=True)
class Reply:
    """A response without a body, such as an error or a redirect."""

    status: int
    headers: dict | None = None


@dataclass(frozen=True)
class Drop:
    """A response whose connection closes after `byte_count` bytes, once any `event` is set."""

    byte_count: int
    event: threading.Event | None = None


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        server = self.server
        path = self.path.partition("?")[0]
        server.requests.append(Received(path, time.monotonic(), dict(self.headers)))
        fault = server.faults[path].pop(0) if server.faults[path] else None
        content = server.routes.get(path, Reply(404))
        if reply := next((item for item in (fault, content) if isinstance(item, Reply)), None):
            self.send_head(reply.status, {"Content-Length": 0} | (reply.headers or {}))
            return
        content = content.encode() if isinstance(content, str) else content
        content_type = _CONTENT_TYPES.get(path.rpartition(".")[2]) or mimetypes.guess_file_type(path)[0]
        headers = {"Content-Type": content_type or "application/octet-stream"}
        byte_range = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(byte_range[1]) if byte_range else 0
        if byte_range:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.send_head(206 if byte_range else 200, headers | {"Content-Length": len(content) - start})
        body = content[start:][: fault.byte_count if fault else None]
        server.sent_bytes[path] += len(body)
        self.wfile.write(body)
        if fault:
            self.close_connection = True
            if fault.event:
                fault.event.wait()


class VideoServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.url = f"http://{address}:{self.server_port}"
        self.routes = {}  # from a path to its content, or to a Reply
        self.faults = collections.defaultdict(list)  # from a path to a Reply or Drop for each of its next requests
        self.requests = []
        self.sent_bytes = collections.Counter()
        self.connection_count = 0

    def verify_request(self, request, client_address):
        self.connection_count += 1
        return True

    def add_route(self, path, content, *faults):
        """Serve `content` at `path` after `faults`, and return its URL."""
        self.routes[path] = content
        self.faults[path] = list(faults)
        return self.url + path

    def pop_paths(self):
        """Return the paths that were requested since the last call."""
        requests, self.requests = self.requests, []
        return [request.path for request in requests]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
