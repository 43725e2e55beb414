"""HTTP and HTTPS through requests, and the Hugging Face Hub, which is read as a web server.

fsspec's own HTTP client hides a reply's status and headers, and only those show that a Range was
ignored or a file was replaced.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Hashable
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from dltensor.files.remote import base
from dltensor.files.remote.base import RemoteFileSystem, TransientError
from dltensor.files.remote.ranges import RemoteFile
from dltensor.files.source import changed
from dltensor.model import urls
from dltensor.model.errors import DltError, IoError, NotFoundError, UnsupportedError, UsageError
from dltensor.model.lazy import require
from dltensor.model.version import VERSION

# The first request asks for this much: it tells the file's size, and covers most headers.
_FIRST_BYTES = 32 << 10
# The library allocates what it reads; at this size that memory is reused, and stays in cache.
_STEP_BYTES = 512 << 10
_TIMEOUTS_S = (10, 60)
_PATH = r"(?is)hf://((?:datasets/|spaces/)?[^/@]+/[^/@]+)(?:@(refs/\w+/[^/]+|[^/]+))?(?:/(.*))?"
# Patterns for the class name of an error, or of one that it wraps. The first match counts.
_FAULTS: tuple[tuple[str, type[Exception], str], ...] = (
    ("SSLCertVerif", IoError, "cannot read: the server's certificate could not be verified"),
    ("TooManyRedirects", IoError, "cannot read: the server redirects without end"),
    ("InvalidURL|InvalidSchema|LocationParse", UsageError, "this is not a valid URL"),
    ("NameResolution|gaierror", IoError, "cannot read: the host name was not found"),
    ("ConnectionRefused", TransientError, "the connection was refused"),
    ("Timeout", TransientError, "the server did not answer in time"),
    ("IncompleteRead", TransientError, "a short reply: the connection dropped"),
)


class _Reply(NamedTuple):
    """The result of a range request. `url` follows redirects and may be signed: never show it."""

    nbytes: int
    size: int
    version: str | None
    url: str
    date: str | None


class _DeniedError(IoError):
    pass


class HttpFileSystem(RemoteFileSystem):
    """A web server. The login and query of `url` are sent with each request to its host."""

    denial_advice = "check the credentials, or whether a signed URL has expired"

    def __init__(self, url: str) -> None:
        super().__init__()
        self._requests = require("requests", "reading a URL")
        user, _, password = urls.login_of(url).partition(":")
        self._query = url.replace(f"{urls.login_of(url)}@", "", bool(user))[len(urls.shown(url)) :]
        # As bytes, since requests would encode text as Latin-1.
        self._auth: Any = user and (unquote_to_bytes(user), unquote_to_bytes(password))
        self._found: dict[str, RemoteFile] = {}
        self._connect()

    def _connect(self) -> None:
        self._session = self._requests.Session()
        # An encoded reply would have other offsets than the file.
        self._session.headers.update(
            {"Accept-Encoding": "identity", "User-Agent": f"dlt/{VERSION}"}
        )
        for scheme in ("http://", "https://"):
            adapter = self._requests.adapters.HTTPAdapter(pool_maxsize=base.AT_ONCE * 4)
            self._session.mount(scheme, adapter)

    def after_fork(self) -> None:
        super().after_fork()
        self._connect()

    def url_of(self, path: str) -> str:
        return path + self._query

    def join(self, folder: str, *steps: str) -> str:
        return super().join(folder, *map(quote, steps))

    def split(self, path: str) -> tuple[str, str]:
        folder, name = super().split(path)
        return folder, unquote(name)

    def find_file(self, path: str) -> RemoteFile:
        return self._found.pop(path, None) or _HttpFile(self, path)

    def version_of(self, path: str) -> Hashable:
        try:
            reply = self.get(path, 0, memoryview(bytearray(_FIRST_BYTES)))
        except NotFoundError:
            return None
        return reply.size, reply.version

    def exists(self, path: str) -> bool:
        """Return whether the file exists, and cache it for the `open` that usually follows."""
        try:
            self._found[path] = self.find_file(path)
        except NotFoundError:
            return False
        return True

    def is_folder(self, path: str) -> bool:
        """Guess from the name, since HTTP has no way to ask."""
        return path.count("/") < 3 or path.lower().endswith(("/", ".zarr"))

    def names(self, folder: str) -> list[str]:
        raise UnsupportedError("a web server does not list its folders", folder)

    def close(self) -> None:
        with self._session:
            super().close()

    def get(self, path: str, start: int, out: memoryview, direct: str | None = None) -> _Reply:
        """Request a range into `out`, with retries. The reply may fill only its start.

        `direct` is where an earlier request was redirected; it gets no credentials.
        """

        def attempt() -> _Reply:
            try:
                with self._session.get(
                    direct or self.url_of(path),
                    headers={"Range": f"bytes={start}-{start + len(out) - 1}"},
                    auth=None if direct else self._auth or None,
                    stream=True,
                    timeout=_TIMEOUTS_S,
                ) as response:
                    return self._reply(response, path, start, out)
            except (DltError, TransientError):
                raise
            except Exception as error:  # their texts repeat the URL, so none is passed on
                raise _request_error(error, path) from None

        return base.retried(attempt, "read", path)

    def _reply(self, response: Any, path: str, start: int, out: memoryview) -> _Reply:
        status, headers, stop = response.status_code, response.headers, start + len(out)
        date = headers.get("Last-Modified")
        version = headers.get("ETag") or date
        if status == 416:
            if start:
                raise changed(path)
            return _Reply(0, 0, version, response.url, date)
        if status not in (200, 206):
            raise self._status_error(status, path)
        if headers.get("Content-Encoding", "identity") != "identity":
            raise UnsupportedError("the server compresses its replies; download it first", path)
        if status == 200:  # fine if the whole file is no more than was asked for
            nbytes = 0 if start else _read_body(response, out)
            if start or response.raw.read(1):
                raise UnsupportedError(
                    "the server ignores Range requests, so the file cannot be read in parts; "
                    "download it first",
                    path,
                )
            if response.raw.length_remaining:  # urllib3 1 does not raise
                raise TransientError("a short reply: the connection dropped")
            return _Reply(nbytes, nbytes, version, response.url, date)
        number = "([0-9]{1,19})"
        span = re.fullmatch(f"bytes {number}-{number}/{number}", headers.get("Content-Range", ""))
        first, last, size = map(int, span.groups()) if span else (-1, -1, -1)
        if first != start or not first <= last < min(stop, size):
            raise IoError(
                "cannot read: the server answered with another range than was asked", path
            )
        nbytes = _read_body(response, out[: last + 1 - first])
        if nbytes <= last - first:
            raise TransientError(f"a short reply ({nbytes:,} of {last + 1 - first:,} bytes)")
        return _Reply(nbytes, size, version, response.url, date)

    def _status_error(self, status: int, path: str) -> Exception:
        answer = f"the server answered {status} {responses.get(status, '')}".strip()
        if status in base.TRANSIENT_STATUSES:
            return TransientError(answer)
        if status in (404, 410):
            return NotFoundError(f"no such file: {answer}", path)
        if status in (401, 403):
            return _DeniedError(f"cannot read: {answer}; {self.denial_advice}", path)
        return IoError(f"cannot read: {answer}", path)


def _read_body(response: Any, out: memoryview) -> int:
    done = 0
    while done < len(out) and (count := response.raw.readinto(out[done : done + _STEP_BYTES])):
        done += count
    return done


def _request_error(error: BaseException | None, path: str) -> Exception:
    names: list[str] = []
    while error and len(names) < 20:
        names.append(type(error).__name__)
        error = error.__cause__ or error.__context__
    for pattern, kind, text in _FAULTS:
        if re.search(pattern, " ".join(names)):
            return kind(text) if kind is TransientError else kind(text, path)
    return TransientError(f"the connection dropped ({names[-1]})")


class _HttpFile(RemoteFile):
    def __init__(self, fs: HttpFileSystem, path: str) -> None:
        self._fs, self.path = fs, path
        first = memoryview(bytearray(_FIRST_BYTES))
        nbytes, self.size, self.version, url, date = fs.get(path, 0, first)
        with contextlib.suppress(ValueError, OverflowError):
            self.modified = parsedate_to_datetime(date or "").timestamp()
        self.head = bytes(first[:nbytes])
        self._direct = url if urlsplit(url).netloc != urlsplit(fs.url_of(path)).netloc else None

    def fetch_into(self, start: int, out: memoryview) -> None:
        while len(out):  # a server may cap the size of a range
            try:
                reply = self._fs.get(self.path, start, out, self._direct)
            except NotFoundError:
                raise changed(self.path) from None
            except _DeniedError:
                if self._direct is None:
                    raise
                reply = self._fs.get(self.path, start, out)  # the signed address has expired
                self._direct = reply.url
            if (reply.size, reply.version) != (self.size, self.version):
                raise changed(self.path)
            start, out = start + reply.nbytes, out[reply.nbytes :]

    def check_unchanged(self) -> None:
        self.fetch_into(0, memoryview(bytearray(min(self.size, 1))))


class HubFileSystem(HttpFileSystem):
    """`hf://[datasets/]OWNER/NAME[@REVISION][/FILE]`.

    huggingface_hub supplies the endpoint and the token, and lists folders.
    """

    denial_advice = "it may be private, gated or misspelt; set HF_TOKEN or run `hf auth login`"

    def __init__(self) -> None:
        super().__init__("")
        self._library = require("huggingface_hub", "hf://")
        settings = require("huggingface_hub.constants", "hf://")
        if settings.HF_HUB_OFFLINE:
            raise UsageError("HF_HUB_OFFLINE is set, and hf:// does not use the download cache")
        self._endpoint = settings.ENDPOINT
        if token := self._library.get_token():

            def sign(request: Any) -> Any:
                request.headers["Authorization"] = f"Bearer {token}"
                return request

            self._auth = sign

    def url_of(self, path: str) -> str:
        repository, revision, file = _parts(path)
        return f"{self._endpoint}/{repository}/resolve/{quote(unquote(revision), safe='')}/{file}"

    def is_folder(self, path: str) -> bool:
        file = _parts(path)[2]
        if not file or super().is_folder(path):
            return True
        return not os.path.splitext(file)[1] and not self.exists(path)

    def names(self, folder: str) -> list[str]:
        try:
            # A shared instance would answer from the listings that it has kept.
            fs = self._library.HfFileSystem(skip_instance_cache=True)
            found = fs.ls(unquote(folder), detail=False)
        except Exception:  # a mirror may serve files only; any real fault shows when one is read
            raise UnsupportedError("the hub does not list this folder", folder) from None
        return sorted(name.rpartition("/")[2] for name in found)


def _parts(path: str) -> tuple[str, str, str]:
    if not (found := re.fullmatch(_PATH, path)):
        raise UsageError("write it as hf://OWNER/MODEL or hf://OWNER/MODEL/FILE", path)
    return found[1], found[2] or "main", found[3] or ""
