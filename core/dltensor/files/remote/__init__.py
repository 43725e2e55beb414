"""Files on other machines, read by range."""

from __future__ import annotations

from dltensor.files.remote.base import RemoteFileSystem


def remote_filesystem(url: str) -> RemoteFileSystem:
    scheme = url.partition("://")[0].lower()
    if scheme in ("http", "https"):
        from dltensor.files.remote.web import HttpFileSystem

        return HttpFileSystem(url)
    if scheme == "hf":
        from dltensor.files.remote.web import HubFileSystem

        return HubFileSystem()
    if scheme in ("s3", "s3a"):
        from dltensor.files.remote.s3 import S3Store

        return S3Store(url)
    from dltensor.files.remote.stores import ObjectStore

    return ObjectStore(url)
