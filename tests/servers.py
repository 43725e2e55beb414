"""Web servers on loopback that serve ranges, count what they send, and can misbehave."""

import contextlib
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit


class RangeServer(ThreadingHTTPServer):
    """`fault(number)` may give, for a request: a status, or drop, short, whole, shifted, capped.

    A status comes with `fault_headers`. An address signed for one range serves no other.
    """

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent, self.lock = [], 0, threading.Lock()
        self.fault, self.redirect_to = lambda number: None, None
        self.fault_headers, self.binds_range = {}, False
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http", "https")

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
        for key, value in {"Content-Length": length, **self.extra, **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers))
            fault = server.fault(len(server.requests) - 1)
        self.extra = {}
        signed_for = parse_qs(urlsplit(self.path).query).get("range")
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int):
            self._head(fault, 0, **server.fault_headers)
        elif signed_for and signed_for != [self.headers["Range"]]:
            self._head(403, 0)
        else:
            self._answer(unquote(urlsplit(self.path).path).lstrip("/"), fault)

    do_HEAD = do_GET

    def _answer(self, name, fault):
        server = self.server
        if server.redirect_to:
            bound = self.headers.get("Range", "") if server.binds_range else ""
            self._head(
                302, 0, Location=f"{server.redirect_to}/{quote(name)}?sig=hush&range={bound}"
            )
        elif not (path := server.folder / name).is_file():
            self._head(404, 0)
        else:
            with path.open("rb") as file:
                self._send(file, fault)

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
        if self.command == "HEAD":
            return
        if fault == "short":
            count, self.close_connection = count // 2, True
        with self.server.lock:
            self.server.sent += count
        if count:
            self.connection.sendfile(file, start, count)


class HubServer(RangeServer):
    """A Hugging Face Hub whose every repository has the commits in `folder`, a subfolder each.

    `refs` gives the commit of each branch, and `api` the questions that it answers.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.RequestHandlerClass = _HubHandler
        self.refs, self.api, self.refuses_head = {}, {"revision", "tree"}, False

    def paths(self, word):
        return [path for path, _ in self.requests if word in path]


class _HubHandler(_Handler):
    def _answer(self, name, fault):
        server, pattern = self.server, r"(?:api/)?.*?/(resolve|revision|tree)/([^/]+)/?(.*)"
        asked = re.fullmatch(pattern, urlsplit(self.path).path)
        if not asked or asked[1] not in {"resolve", *server.api}:
            return self._head(404, 0)
        action, revision, name = map(unquote, asked.groups())
        commit = server.refs.get(revision, revision)
        root = server.folder / commit
        if self.command == "HEAD" and server.refuses_head:
            return self._head(405, 0)
        if not root.is_dir():
            return self._head(404, 0, X_Error_Code="RevisionNotFound")
        if action == "revision":
            return self._json({"id": "o/m", "sha": commit})
        if action == "tree" and (root / name).is_dir():
            return self._json([_tree_entry(path, root) for path in (root / name).rglob("*")])
        if action == "tree" or not (root / name).is_file():
            return self._head(404, 0, X_Error_Code="EntryNotFound")
        self.extra = {"X-Repo-Commit": commit}
        return super()._answer(f"{commit}/{name}", fault)

    def _json(self, document):
        self._head(200, len(body := json.dumps(document).encode()))
        self.wfile.write(body)


def _tree_entry(path, root):
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": str(path.relative_to(root)),
        "size": path.stat().st_size,
        "oid": "",
    }


@contextlib.contextmanager
def serving(folder, kind=RangeServer, **options):
    with kind(folder, **options) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
