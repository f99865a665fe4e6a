"""Web servers on loopback with the faults that a real registry or index cannot be made to have."""

import contextlib
import http.server
import threading
import time

from .publisher import PlainHandler

MAINTENANCE_PAGE = b"<!DOCTYPE html><html><body>PyTorch's mirror is down. <a href='/status'>Status</a></body></html>"


class _Handler(PlainHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        with contextlib.suppress(ConnectionError):
            self.server.respond(self)

    do_HEAD = do_GET

    def send_slowly(self, prefix):
        """Send `prefix`, and then one byte at a time until the server closes."""
        self.wfile.write(prefix)
        while not self.server.closing:
            self.wfile.write(b"x")
            time.sleep(0.02)


@contextlib.contextmanager
def serve_handler(respond):
    """Call `respond(handler)` for each request. The server's `requests` logs each path and Authorization header."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.requests, server.closing = respond, [], False
        server.host = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing = True
            server.shutdown()


SLOW_RESPONSE_PREFIXES = {
    "headers": b"HTTP/1.1 200 OK\r\nServer: ",
    "body": b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 9000000\r\n\r\n",
}
