"""HTTP and HTTPS through requests.

fsspec's own HTTP client hides a reply's status and headers, and only those show that a Range was
ignored or a file was replaced.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Hashable
from email.utils import parsedate_to_datetime
from functools import partial
from http.client import responses
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from dltensor.files.remote import base
from dltensor.files.remote.base import RemoteFileSystem, Result, TransientError
from dltensor.files.remote.ranges import RemoteFile
from dltensor.files.source import changed
from dltensor.model import urls
from dltensor.model.errors import (
    DeniedError,
    DltError,
    IoError,
    NotFoundError,
    UnsupportedError,
    UsageError,
)
from dltensor.model.lazy import require
from dltensor.model.version import VERSION

# The first request asks for this much: it tells the file's size, and covers most headers.
FIRST_BYTES = 32 << 10
# The library allocates what it reads; at this size that memory is reused, and stays in cache.
_STEP_BYTES = 512 << 10
_TIMEOUTS_S = (10, 60)
# Where trusted certificates are. requests reads only its own variables, which come before these.
_TRUST_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_UNTRUSTED = (
    "cannot read: the server's certificate could not be verified; name its issuer's certificate in "
    "SSL_CERT_FILE or SSL_CERT_DIR, or in REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE if that is set"
)


class UntrustedError(IoError):
    """The server's certificate could not be verified."""


class RefusedError(IoError):
    """The server answered with an error that a retry would not mend."""


class _ForbiddenError(RefusedError, DeniedError):
    pass


# Patterns for the class name of an error, or of one that it wraps. The first match counts.
_FAULTS: tuple[tuple[str, type[Exception], str], ...] = (
    ("SSLCertVerif", UntrustedError, _UNTRUSTED),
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
        self._pause = base.Pause()
        self._connect()

    def _connect(self) -> None:
        self._session = self._requests.Session()
        trusted = (os.environ.get(name, "") for name in _TRUST_VARIABLES)
        self._session.verify = next(filter(os.path.exists, trusted), True)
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
        return self._found.pop(path, None) or _HttpFile(self, path, self._first_address(path))

    def _first_address(self, path: str) -> str | None:
        """Return where to start reading, or None for the file's own URL."""
        return None

    def version_of(self, path: str) -> Hashable:
        try:
            reply = self.get(path, 0, memoryview(bytearray(FIRST_BYTES)))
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
        span = {"Range": f"bytes={start}-{start + len(out) - 1}"}
        read = partial(self._reply, path, start, out)
        return self._request("GET", path, read, direct, headers=span)

    def redirect_of(self, path: str, method: str) -> str | None:
        """Return the address on another host that the file's URL leads to, if there is one.

        No range is sent, since an address may be signed for only the range that was asked for.
        """
        home = urlsplit(self.url_of(path)).netloc

        def stop_on_leaving(response: Any, **_: object) -> None:
            if response.is_redirect:
                target = urljoin(response.url, self._session.get_redirect_target(response))
                if urlsplit(target).netloc != home:
                    response.url = target
                    del response.headers["Location"]

        def read(response: Any) -> str | None:
            if not response.ok:
                raise self._status_error(response, path)
            return None if urlsplit(response.url).netloc == home else str(response.url)

        return self._request(method, path, read, hooks={"response": stop_on_leaving})

    def _request(
        self,
        method: str,
        path: str,
        read: Callable[[Any], Result],
        direct: str | None = None,
        **options: Any,
    ) -> Result:
        """Return what `read` makes of the response, with retries."""

        def attempt() -> Result:
            with self._session.request(
                method,
                direct or self.url_of(path),
                auth=None if direct else self._auth or None,
                stream=method == "GET",
                timeout=_TIMEOUTS_S,
                **options,
            ) as response:
                self._check_origin(response)
                return read(response)

        return self._retried(attempt, path)

    def _retried(self, work: Callable[[], Result], path: str) -> Result:
        """Return `work()`, with retries, and with a client library's errors turned into ours."""

        def attempt() -> Result:
            try:
                return work()
            except (DltError, TransientError):
                raise
            except Exception as error:  # their texts repeat the URL, so none is passed on
                raise _request_error(error, path) from None

        return base.retried(attempt, "read", path, self._pause)

    def _check_origin(self, response: Any) -> None:
        """Raise if the response does not belong with the earlier ones."""

    def _reply(self, path: str, start: int, out: memoryview, response: Any) -> _Reply:
        status, headers, stop = response.status_code, response.headers, start + len(out)
        date = headers.get("Last-Modified")
        version = headers.get("ETag") or date
        if status == 416:
            if start:
                raise changed(path)
            return _Reply(0, 0, version, response.url, date)
        if status not in (200, 206):
            raise self._status_error(response, path)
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

    def _status_error(self, response: Any, path: str) -> Exception:
        status = response.status_code
        answer = f"the server answered {status} {responses.get(status, '')}".strip()
        if status in base.TRANSIENT_STATUSES:
            return TransientError(answer, _stated_wait_s(response.headers))
        if status in (404, 410):
            return NotFoundError(f"no such file: {answer}", path)
        if status in (401, 403):
            kind = _ForbiddenError if status == 403 else RefusedError
            return kind(f"cannot read: {answer}; {self.denial_advice}", path)
        return RefusedError(f"cannot read: {answer}", path)


def _stated_wait_s(headers: Any) -> float:
    """Return the wait that `RateLimit` gives for a spent quota, or `Retry-After` does, or 0."""
    from urllib3 import Retry, exceptions

    spent = re.findall(r"\br *= *0 *; *t *= *([0-9]{1,9})", headers.get("RateLimit", ""))
    waits_s = [0.0, *map(float, spent)]
    with contextlib.suppress(exceptions.InvalidHeader, OverflowError, ValueError):
        waits_s.append(Retry().parse_retry_after(headers.get("Retry-After", "")))
    return max(waits_s)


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
    """A file that is read from where its URL redirects, for as long as that address serves."""

    def __init__(self, fs: HttpFileSystem, path: str, direct: str | None) -> None:
        self._fs, self.path, self._direct = fs, path, direct
        first = memoryview(bytearray(FIRST_BYTES))
        nbytes, self.size, self.version, url, date = self._get(0, first)
        with contextlib.suppress(ValueError, OverflowError):
            self.modified = parsedate_to_datetime(date or "").timestamp()
        self.head = bytes(first[:nbytes])
        self._direct = url if urlsplit(url).netloc != urlsplit(fs.url_of(path)).netloc else None

    def _get(self, start: int, out: memoryview) -> _Reply:
        """Try the remembered address, then a new one, and from then on the file's own URL."""
        for is_new in (False, True):
            if direct := self._direct:
                # Services differ in the status for an address that has expired.
                with contextlib.suppress(RefusedError, NotFoundError):
                    return self._fs.get(self.path, start, out, direct)
                if self._direct == direct:  # or another thread has renewed it
                    self._direct = None if is_new else self._fs.redirect_of(self.path, "GET")
        return self._fs.get(self.path, start, out)

    def fetch_into(self, start: int, out: memoryview) -> None:
        while len(out):  # a server may cap the size of a range
            try:
                reply = self._get(start, out)
            except NotFoundError:
                raise changed(self.path) from None
            if (reply.size, reply.version) != (self.size, self.version):
                raise changed(self.path)
            start, out = start + reply.nbytes, out[reply.nbytes :]

    def check_unchanged(self) -> None:
        self.fetch_into(0, memoryview(bytearray(min(self.size, 1))))
