"""A web server on loopback that serves ranges, counts what it sends, and can misbehave."""

import contextlib
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class RangeServer(ThreadingHTTPServer):
    """`fault(number)` may give, for a request: a status, or drop, short, whole, shifted, capped."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent, self.lock = [], 0, threading.Lock()
        self.fault, self.redirect_to = lambda number: None, None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _head(self, status, length, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers))
            fault = server.fault(len(server.requests) - 1)
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if fault == "drop":
            self.close_connection = True
        elif server.redirect_to:
            self._head(302, 0, Location=server.redirect_to + urlsplit(self.path).path + "?sig=hush")
        elif isinstance(fault, int) or not path.is_file():
            self._head(fault if isinstance(fault, int) else 404, 0)
        else:
            with path.open("rb") as file:
                self._send(file, fault)

    do_HEAD = do_GET  # only ever with a fault

    def _send(self, file, fault):
        status = os.fstat(file.fileno())
        size, tag = status.st_size, f'"{status.st_mtime_ns}"'
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, count = 0, size
        if not asked or fault == "whole":
            self._head(200, size, ETag=tag)
        elif (start := int(asked[1]) + (fault == "shifted")) >= size:
            self._head(416, count := 0)
        else:
            count = (
                min(int(asked[2]) + 1, size, start + (5000 if fault == "capped" else size)) - start
            )
            span = f"bytes {start}-{start + count - 1}/{size}"
            date = self.date_time_string(status.st_mtime)
            self._head(206, count, ETag=tag, Content_Range=span, Last_Modified=date)
        if fault == "short":
            count, self.close_connection = count // 2, True
        with self.server.lock:
            self.server.sent += count
        if count:
            self.connection.sendfile(file, start, count)


@contextlib.contextmanager
def serving(folder):
    with RangeServer(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
