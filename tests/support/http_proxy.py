"""An HTTP proxy on loopback, forward or reverse, that injects faults into requests to one upstream server."""

import contextlib
import http.client
import http.server
import threading
import types
from urllib.parse import urlsplit


@contextlib.contextmanager
def run_proxy(upstream_address):
    """Yield `address`, `requests` and two hooks. Requests are forwarded one at a time.

    `intercept(request)` may return a status to answer with, and `rewrite(request, body)` returns the response's body.
    """
    proxy = types.SimpleNamespace(requests=[], intercept=lambda request: None, rewrite=lambda request, body: body)
    lock = threading.RLock()

    def forward_request(request):
        proxy.requests.append(request)
        if status := proxy.intercept(request):
            return status, {}, b""
        with contextlib.closing(http.client.HTTPConnection(upstream_address)) as connection:
            headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
            connection.request(request.method, request.path, request.body, headers)
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), proxy.rewrite(request, response.read())

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.removeprefix(f"http://{urlsplit(self.path).netloc}")
            with lock:
                request = types.SimpleNamespace(method=self.command, path=path, headers=self.headers, body=body)
                status, headers, content = forward_request(request)
            self.send_response_only(status)
            headers = {name.lower(): value for name, value in headers.items()}
            if self.command != "HEAD" or "content-length" not in headers:
                headers["content-length"] = str(len(content))
            if "location" in headers:
                headers["location"] = headers["location"].replace(upstream_address, proxy.address)
            for name, value in headers.items():
                if name not in ("connection", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # a client may close once it has the headers
                self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        proxy.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield proxy
        server.shutdown()
