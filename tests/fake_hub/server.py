"""The fake Hub's HTTP server, with fault injection."""

import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# "dropped" closes the connection before the request is served. "lost" closes it afterwards.
FAULTS = (500, 429, "dropped", "lost")


@dataclass
class Request:
    method: str
    path: str
    query: dict = field(repr=False)
    headers: object = field(repr=False)
    body: bytes = field(repr=False)
    route: str = ""
    path_parameters: dict = field(default_factory=dict, repr=False)

    def parse_json(self):
        return json.loads(self.body)


@dataclass
class Response(Exception):
    """An HTTP response, which a route returns or raises. A body that is not bytes is sent as JSON."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


def make_error_response(status, message, error_code=None, **headers):
    headers = {"X-Error-Message": message, **({"X-Error-Code": error_code} if error_code else {}), **headers}
    return Response({"error": message}, status, headers)


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, router):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.router = router
        self.lock = threading.RLock()

    def dispatch_request(self, request):
        """Return the response to send, or None to close the connection."""
        with self.lock:
            self.router.match_route(request)
            self.hub.requests.append(request)
            match self.hub.intercept(request):
                case None:
                    return self.router.serve_request(request)
                case "lost":
                    self.router.serve_request(request)
                case Response() as response:
                    return response
                case 429:
                    return Response(b"Too many requests", 429, {"RateLimit": '"api";r=0;t=1'})
                case int(status):
                    return Response(b"<html>Server error</html>", status, {"Content-Type": "text/html"})
        return None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        response = self.server.dispatch_request(
            Request(self.command, url.path, query, self.headers, self.read_body())
        )
        if response is None:
            self.close_connection = True
            return
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in {"Content-Length": len(body), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *args):
        pass
