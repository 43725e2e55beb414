"""Object stores, and whatever else fsspec knows. Credentials come from each one's usual places."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from typing import Any, TypeVar

from dltensor.files.remote.place import PassingError, RemotePlace, retried
from dltensor.files.remote.ranges import RemoteFile
from dltensor.files.source import changed
from dltensor.model import urls
from dltensor.model.errors import IoError, MissingPackageError, NotFoundError, UsageError
from dltensor.model.lazy import require

Result = TypeVar("Result")

_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}
_PASSING = r"(?i)timeout|connection|payload|incomplete|disconnect|slow ?down|throttl|unavailable"


class Store(RemotePlace):
    def __init__(self, url: str) -> None:
        super().__init__()
        fsspec, self._url, scheme = require("fsspec", "reading a URL"), url, url.partition(":")[0]
        if not urls.is_web(url) and re.search(r"\?[^/]*=", url):
            raise UsageError(f"a {scheme}:// URL cannot have a query, such as a version", url)
        try:
            # A listing kept from earlier would hide a change, or a file that a worker has written.
            self.fs = fsspec.core.url_to_fs(url, use_listings_cache=False)[0]
        except ImportError as error:
            package = _PACKAGES.get(scheme)
            detail = (
                f"{scheme}:// needs {package}: pip install {package}" if package else str(error)
            )
            raise MissingPackageError(detail) from None
        except Exception as error:
            kind = UsageError if isinstance(error, ValueError) else IoError
            raise kind(f"cannot open: {self._fit_to_show(error)}", url) from None

    def _fit_to_show(self, error: Exception) -> str:
        text = urls.scrubbed(" ".join(str(error).split())) or type(error).__name__
        secrets = re.findall(r"://[^/:@]*:([^/@]+)@|[?&][^=&]*=([^&]{6,})", self._url)
        for secret in filter(None, (word for pair in secrets for word in pair)):
            text = text.replace(secret, "...")
        return text[:300]

    def inner(self, path: str) -> str:
        """In a chain such as `zip://a.npy::s3://b/c.zip`, only the first link names the file."""
        link = next(link for link in path.split("::") if "://" in link)
        return str(self.fs._strip_protocol(link))

    def call(self, doing: str, path: str, work: Callable[[], Result]) -> Result:
        """Each library has errors of its own, so they are told apart by what they say."""

        def attempt() -> Result:
            try:
                return work()
            except (PassingError, IoError):
                raise
            except FileNotFoundError as error:
                said = self._fit_to_show(error)
                what = said if "bucket" in said.lower().split() else "no such file (404)"
                raise NotFoundError(what, path) from None
            except Exception as error:
                said = self._fit_to_show(error)
                if type(error).__name__ == "FileExpired":
                    raise changed(path) from None
                if isinstance(error, PermissionError):
                    raise IoError(f"cannot {doing}: access denied (403): {said}", path) from None
                is_busy = getattr(error, "errno", None) in (
                    errno.EBUSY,
                    getattr(errno, "EREMOTEIO", errno.EBUSY),
                )
                if is_busy or re.search(_PASSING, f"{type(error).__name__} {said}"):
                    raise PassingError(said) from None
                raise IoError(f"cannot {doing}: {said}", path) from None

        return retried(attempt, doing, path)

    def info(self, path: str) -> dict[str, Any] | None:
        try:
            return self.call("read", path, lambda: dict(self.fs.info(self.inner(path))))
        except NotFoundError:
            return None

    def reach(self, path: str) -> RemoteFile:
        return _StoredFile(self, path)

    def exists(self, path: str) -> bool:
        return self.info(path) is not None

    def is_folder(self, path: str) -> bool:
        return (self.info(path) or {}).get("type") == "directory"

    def names(self, folder: str) -> list[str]:
        inner = self.inner(folder).rstrip("/")
        found = self.call("read", folder, lambda: self.fs.ls(inner, detail=False))
        paths = {path.rstrip("/") for path in found} - {inner}
        return sorted(path.rpartition("/")[2] for path in paths)


def _version(info: dict[str, Any]) -> list[Any]:
    return [info.get(key) for key in _VERSION_KEYS]


class _StoredFile(RemoteFile):
    """Reads through file objects, with which S3 and its like refuse a version that has gone."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self.path, self._fetches = store, path, 0
        self._idle: list[Any] = []
        info = store.call("read", path, self._open_one)
        self._is_buffered = bool(self._idle)
        if info.get("type") == "directory":
            raise NotFoundError("no such file: it is a folder", path)
        self.size, self.version = int(info["size"]), _version(info)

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
            data = fs.cat_file(inner, start, stop)
        else:
            try:
                file = self._idle.pop()
            except IndexError:
                file = fs.open(inner, "rb", cache_type="none")
            if _version(file.details) != self.version:
                raise changed(self.path)
            file.seek(start)
            data = file.read(stop - start)
            self._idle.append(file)
        if len(data) != stop - start:
            self.confirm()
            raise PassingError(f"a reply of {len(data):,} bytes to a request for {stop - start:,}")
        return bytes(data)

    @property
    def may_have_mixed(self) -> bool:
        return self._fetches > 1

    def confirm(self) -> None:
        if _version(self._store.info(self.path) or {}) != self.version:
            raise changed(self.path)
