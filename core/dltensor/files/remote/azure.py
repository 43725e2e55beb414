"""Waiting for Azure's Copy Blob, which may end after the request that adlfs sends has returned."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from dltensor.model.errors import IoError
from dltensor.model.lazy import require

# Tests shorten these: the wait between questions, and how long a copy may make no progress.
POLL_S, STALLED_AFTER_S = 0.5, 600.0


def copy_properties(fs: Any, inner: str) -> Any:
    """Return the state of the last copy to a blob, which adlfs leaves out of `info`."""

    async def ask() -> Any:
        async with fs.service_client.get_blob_client(*fs.split_path(inner)[:2]) as blob:
            return (await blob.get_blob_properties()).copy

    return require("fsspec.asyn", "writing to a URL").sync(fs.loop, ask)


def wait_for_copy(ask: Callable[[], Any], path: str) -> None:
    """Return once the `copy_properties` from `ask` show success. Raise if they never will."""
    progress, since = None, time.monotonic()
    while (copy := ask()).status == "pending":
        if copy.progress != progress:
            progress, since = copy.progress, time.monotonic()
        elif time.monotonic() - since > STALLED_AFTER_S:
            raise IoError(f"cannot write: Azure's copy has stalled at {progress} bytes", path)
        time.sleep(POLL_S)
    if copy.status not in ("success", None):
        why = copy.status_description or "no reason is given"
        raise IoError(f'cannot write: Azure\'s copy ended as "{copy.status}": {why}', path)
