"""Object stores and other fsspec file systems. Each finds its credentials in its usual way."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Hashable
from datetime import datetime
from typing import Any, TypeVar

from dltensor.files.atomic import SpooledTransaction, Staging, Transaction
from dltensor.files.filesystem import Folder
from dltensor.files.remote import azure
from dltensor.files.remote.base import TRANSIENT_STATUSES, RemoteFileSystem, TransientError, retried
from dltensor.files.remote.ranges import RemoteFile
from dltensor.files.source import changed
from dltensor.model import urls
from dltensor.model.errors import (
    DeniedError,
    ExistsError,
    IoError,
    MissingPackageError,
    NotFoundError,
    UsageError,
)
from dltensor.model.install import install_hint
from dltensor.model.lazy import require

Result = TypeVar("Result")

_DATE_KEYS = ("mtime", "LastModified", "last_modified", "modify", "created")
_TAG_KEYS = ("ETag", "etag", "generation")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_PACKAGES |= dict.fromkeys(urls.AZURE_SCHEMES, "adlfs")
_WITH_BUCKETS = set(_PACKAGES)
# gcsfs raises ProxyError for a 502, and S3 can cut its reply short when it is busy.
_TRANSIENT = (
    r"(?i)timeout|connect|payload|incomplete|slow ?down|throttl|unavailable"
    r"|ProxyError|ResponseParser"
)
_BUSY = (errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EBUSY))


def _status_of(error: BaseException | None) -> int | None:
    """Return the HTTP status from an error of Google's, Azure's or Amazon's client."""
    for each in (error, error and error.__cause__):
        response = getattr(each, "response", None)
        amazon = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        found = (getattr(each, name, None) for name in ("code", "status_code", "status"))
        for status in (amazon.get("HTTPStatusCode"), *found):
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def fault_of(error: Exception, text: str, doing: str, path: str) -> Exception:
    """Translate an error of any fsspec backend, going by its status, class name and text.

    `text` is its message without credentials. `doing` is a verb, and "create" for a conditional
    write.
    """
    kind, status = type(error).__name__, _status_of(error)
    if doing == "create" and (isinstance(error, FileExistsError) or status in (409, 412)):
        return ExistsError("already exists", path)
    if isinstance(error, FileNotFoundError) or status == 404:
        is_bucket = {"bucket", "container"} & set(text.lower().split())
        return NotFoundError(text if is_bucket else "no such file (404)", path)
    if kind == "FileExpired" or (doing == "read" and status == 412):
        return changed(path)
    if isinstance(error, PermissionError) or status in (401, 403):
        number = f" ({status})" if status else ""
        return DeniedError(f"cannot {doing}: access denied{number}: {text}", path)
    is_busy = status in TRANSIENT_STATUSES or getattr(error, "errno", None) in _BUSY
    if is_busy or re.search(_TRANSIENT, f"{kind} {text}"):
        return TransientError(text)
    return IoError(f"cannot {doing}: {text}", path)


class ObjectStore(RemoteFileSystem):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url, self._scheme = url, url.partition(":")[0]
        if not urls.is_web(url) and re.search(r"\?[^/]*=", url):
            raise UsageError(f"a {self._scheme}:// URL cannot have a query, such as a version", url)
        self._lock = threading.RLock()
        # Other synchronous file systems share a connection, or a position in an archive.
        self._needs_lock = not self.fs.async_impl and self._scheme not in ("file", "local")

    @functools.cached_property
    def fs(self) -> Any:
        return self._connect()

    def _connect(self) -> Any:
        """Connect with no listings cache, which would hide a change or a worker's file."""
        if self._scheme in _WITH_BUCKETS:
            return self._file_system(use_listings_cache=False)
        # SFTP hands that setting on to paramiko, and FTP cannot list without its cache.
        return self._file_system(skip_instance_cache=True)

    def _file_system(self, **settings: Any) -> Any:
        fsspec = require("fsspec", "reading a URL")
        try:
            return fsspec.core.url_to_fs(self._url, **settings)[0]
        except ImportError as error:
            package = _PACKAGES.get(self._scheme)
            detail = install_hint(f"{self._scheme}://", package) if package else str(error)
            raise MissingPackageError(detail) from None
        except Exception as error:
            kind = UsageError if isinstance(error, ValueError) else IoError
            raise kind(f"cannot open: {self._scrubbed(error)}", self._url) from None

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.RLock()
        if loops := sys.modules.get("fsspec.asyn"):
            loops.reset_lock()  # older ones would go on waiting for the parent's event loop
        # Keep the old client alive: collecting it would close the parent's connection.
        self._inherited = vars(self).pop("fs", None), vars(self).get("_inherited")

    def _scrubbed(self, error: Exception) -> str:
        text = urls.scrubbed(" ".join(str(error).split())) or type(error).__name__
        secrets = re.findall(r"://[^/:@]*:([^/@]+)@|[?&][^=&]*=([^&]{6,})", self._url)
        for secret in filter(None, (word for pair in secrets for word in pair)):
            text = text.replace(secret, "...")
        return text[:300]

    def inner(self, path: str) -> str:
        """Return fsspec's path. In `zip://a.npy::s3://b/c.zip`, the first link names the file."""
        typed = urls.with_login_of(self._url, path)  # to some services, it is part of the path
        link = next(link for link in typed.split("::") if "://" in link)
        return str(self.fs._strip_protocol(link))

    def call(self, doing: str, path: str, work: Callable[[], Result]) -> Result:
        """Run `work`, with retries. It must look `fs` up each time, since that may be replaced."""

        def attempt() -> Result:
            try:
                with self._lock if self._needs_lock else contextlib.nullcontext():
                    return work()
            except (TransientError, IoError):
                raise
            except Exception as error:
                raise fault_of(error, self._scrubbed(error), doing, path) from None

        return retried(attempt, doing, path)

    def _query(self, path: str, ask: Callable[[str], Result]) -> Result:
        def work() -> Result:
            if self._scheme not in _WITH_BUCKETS:
                self.fs.invalidate_cache()
            return ask(self.inner(path))

        return self.call("read", path, work)

    def info(self, path: str) -> dict[str, Any]:
        """Return fsspec's details of `path`, which are empty if it does not exist."""
        try:
            return dict(self._query(path, lambda inner: self.fs.info(inner)))
        except NotFoundError:
            return {}

    def version_of(self, path: str) -> Hashable:
        info = self.info(path)
        return None if not info or info["type"] == "directory" else (info["size"], _version(info))

    def find_file(self, path: str) -> RemoteFile:
        return _StoreFile(self, path)

    def exists(self, path: str) -> bool:
        return bool(self.info(path))

    def is_folder(self, path: str) -> bool:
        return self.info(path).get("type") == "directory"

    def names(self, folder: str) -> list[str]:
        inner = self.inner(folder).rstrip("/")
        found = self._query(folder, lambda _: self.fs.ls(inner, detail=False))
        paths = {path.rstrip("/") for path in found} - {inner}
        return sorted(path.rpartition("/")[2] for path in paths)

    def names_starting(self, folder: str, prefix: str) -> list[str]:
        return [name for name in self.names(folder) if name.startswith(prefix)]

    def files_under(self, path: str) -> list[str]:
        """Return relative paths. One that is empty or ends in a slash is a folder marker."""
        found = self._query(path, lambda inner: self.fs.find(inner))
        return [name[len(self.inner(path)) + 1 :] for name in found]

    def check_writable(self, path: str) -> None:
        self.changes = None  # from here on, the changes are our own

    def transaction(
        self, folder: str, name: str, *, force: bool, sync: bool, is_one_file: bool
    ) -> Transaction:
        from dltensor.files.remote.atomic import StoreTransaction, upload_locked

        parent = Folder(self, folder)
        self._check_bucket(parent.path_of(name))
        if is_one_file:
            return SpooledTransaction(name, functools.partial(upload_locked, parent, name, force))
        return StoreTransaction(parent, name, force)

    def join_staging(self, folder: str, final: str, prefix: str, sync: bool) -> Staging:
        from dltensor.files.remote.atomic import RemoteStaging

        return RemoteStaging(Folder(self, folder), Folder(self, final), prefix)

    def _check_bucket(self, path: str) -> None:
        """Raise if the bucket is known to be absent. A writer may lack the right to ask."""
        if self._scheme in _WITH_BUCKETS:
            bucket = self.inner(path).partition("/")[0]
            with contextlib.suppress(IoError):
                try:
                    self.call("read", path, lambda: self._head_bucket(bucket))
                except NotFoundError:
                    raise NotFoundError(f'there is no bucket "{bucket}"', path) from None

    def _head_bucket(self, bucket: str) -> object:
        return self.fs.info(bucket)

    def _make_folder_for(self, path: str) -> None:
        if not self.fs.async_impl:
            self.fs.makedirs(self.inner(path).rpartition("/")[0], exist_ok=True)

    def upload(self, local: str, path: str, shown_as: str) -> None:
        fs, inner = self.fs, self.inner(path)

        def put() -> None:
            if fs.async_impl:
                fs.put_file(local, inner)
            else:  # a file system, where a file can be seen while it grows
                self._make_folder_for(path)
                fs.put_file(local, hidden := f"{inner}.{os.urandom(4).hex()}.part")
                fs.mv(hidden, inner)

        self.call("write", shown_as, put)

    def put_small(self, path: str, data: bytes) -> None:
        def put() -> None:
            self._make_folder_for(path)
            self.fs.pipe_file(self.inner(path), data)

        self.call("write", path, put)

    def copy(self, source: str, target: str) -> None:
        """Copy one file, and return only once the source is no longer needed."""

        def copy() -> None:
            self._make_folder_for(target)
            try:
                self.fs.cp_file(self.inner(source), self.inner(target))
            except NotImplementedError:  # as over FTP and SFTP
                self._copy_through_here(source, target)

        self.call("write", target, copy)
        if self._scheme in urls.AZURE_SCHEMES:
            ask = functools.partial(azure.copy_properties, self.fs, self.inner(target))
            azure.wait_for_copy(lambda: self.call("write", target, ask), target)

    def _copy_through_here(self, source: str, target: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            local = os.path.join(folder, "copy")
            self.call("write", target, lambda: self.fs.get_file(self.inner(source), local))
            self.upload(local, target, target)

    def remove(self, path: str) -> None:
        """Delete one file. fsspec's `rm` would take a `*` in its name for a pattern."""
        self.call("remove", path, lambda: self.fs.rm_file(self.inner(path)))


def _date(info: dict[str, Any]) -> Any:
    return next(filter(None, map(info.get, _DATE_KEYS)), None)


def modified(info: dict[str, Any]) -> float | None:
    """Return the modification time in `info`, in seconds since 1970."""
    date = _date(info)
    if isinstance(date, datetime):
        return date.timestamp()
    return date if isinstance(date, int | float) else None


def _version(info: dict[str, Any]) -> Hashable:
    return info.get("size"), _date(info), *map(info.get, _TAG_KEYS)


class _StoreFile(RemoteFile):
    """A file read through fsspec's file objects, with which S3 refuses a replaced version."""

    def __init__(self, store: ObjectStore, path: str) -> None:
        self._store, self.path, self._fetches = store, path, 0
        self._idle: list[Any] = []
        info = store.call("read", path, self._open_one)
        self._is_buffered = bool(self._idle)
        if info.get("type") == "directory":
            raise NotFoundError("no such file: it is a folder", path)
        self.size, self.version = int(info["size"]), _version(info)
        self.modified = modified(info)

    def _open_one(self) -> dict[str, Any]:
        fs, inner = self._store.fs, self._store.inner(self.path)
        file = fs.open(inner, "rb", cache_type="none")
        if not isinstance(file, require("fsspec.spec", "reading a URL").AbstractBufferedFile):
            file.close()
            return dict(fs.info(inner))
        self._idle.append(file)
        return dict(file.details)

    def fetch_into(self, start: int, out: memoryview) -> None:
        self._fetches, stop = self._fetches + 1, start + len(out)
        try:
            out[:] = self._store.call("read", self.path, lambda: self._fetch_once(start, stop))
        except NotFoundError:
            raise changed(self.path) from None

    def _fetch_once(self, start: int, stop: int) -> bytes:
        fs, inner = self._store.fs, self._store.inner(self.path)
        if not self._is_buffered:
            data = fs.cat_file(inner, start=start, end=stop)
        else:
            try:
                file = self._idle.pop()
            except IndexError:
                file = None
            if file is None or file.fs is not fs:  # as after a fork
                file = fs.open(inner, "rb", cache_type="none")
            if _version(file.details) != self.version:
                raise changed(self.path)
            file.seek(start)
            data = file.read(stop - start)
            self._idle.append(file)
        if len(data) != stop - start:
            self.check_unchanged()
            raise TransientError(
                f"a reply of {len(data):,} bytes to a request for {stop - start:,}"
            )
        return bytes(data)

    @property
    def may_have_mixed(self) -> bool:
        return self._fetches > 1

    def check_unchanged(self) -> None:
        if _version(self._store.info(self.path)) != self.version:
            raise changed(self.path)
