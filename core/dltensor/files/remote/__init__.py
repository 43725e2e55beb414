"""Files on other machines, read by range."""

from __future__ import annotations

from contextlib import ExitStack

from dltensor.files.remote import proxies
from dltensor.files.remote.base import RemoteFileSystem


def remote_filesystem(url: str, job: ExitStack | None = None) -> RemoteFileSystem:
    """Return a new file system. Those of one `job` read a repository at the same commit."""
    proxies.prepare_for_fork(url)
    scheme = url.partition("://")[0].lower()
    if scheme in ("http", "https"):
        from dltensor.files.remote.web import HttpFileSystem

        return HttpFileSystem(url)
    if scheme == "hf":
        from dltensor.files.remote.hub import HubFileSystem

        return HubFileSystem(url, job or ExitStack())
    if scheme in ("s3", "s3a"):
        from dltensor.files.remote.s3 import S3Store

        return S3Store(url)
    from dltensor.files.remote.stores import ObjectStore

    return ObjectStore(url)


def pinned(path: str, job: ExitStack) -> str:
    """Return a path by which another process reads the commit that `job` has opened at `path`."""
    if not path.lower().startswith("hf://"):
        return path
    from dltensor.files.remote import hub

    return hub.pinned(path, job)
