"""Each of fsspec's libraries has errors of its own, so they are told apart by what they carry."""

from __future__ import annotations

import errno
import re

from dltensor.files.remote.base import PASSING_STATUSES, PassingError
from dltensor.files.source import changed
from dltensor.model.errors import ExistsError, IoError, NotFoundError

# gcsfs raises ProxyError for a 502, and S3 can cut its reply short when it is busy.
_PASSING = (
    r"(?i)timeout|connect|payload|incomplete|slow ?down|throttl|unavailable"
    r"|ProxyError|ResponseParser"
)
_BUSY = (errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EBUSY))


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status, as the clients of Google, Azure and Amazon keep it."""
    for each in (error, error and error.__cause__):
        response = getattr(each, "response", None)
        amazon = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        found = (getattr(each, name, None) for name in ("code", "status_code", "status"))
        for status in (amazon.get("HTTPStatusCode"), *found):
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def fault_of(error: Exception, said: str, doing: str, path: str) -> Exception:
    """`said` is the error's text, fit to show. `doing` is "create" for a conditional write."""
    kind, status = type(error).__name__, _status_of(error)
    if doing == "create" and (isinstance(error, FileExistsError) or status in (409, 412)):
        return ExistsError("already exists", path)
    if isinstance(error, FileNotFoundError) or status == 404:
        is_bucket = {"bucket", "container"} & set(said.lower().split())
        return NotFoundError(said if is_bucket else "no such file (404)", path)
    if kind == "FileExpired" or (doing == "read" and status == 412):
        return changed(path)
    if isinstance(error, PermissionError) or status in (401, 403):
        number = f" ({status})" if status else ""
        return IoError(f"cannot {doing}: access denied{number}: {said}", path)
    is_busy = status in PASSING_STATUSES or getattr(error, "errno", None) in _BUSY
    if is_busy or re.search(_PASSING, f"{kind} {said}"):
        return PassingError(said)
    return IoError(f"cannot {doing}: {said}", path)
