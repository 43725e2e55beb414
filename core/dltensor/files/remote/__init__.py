"""Files on other machines, read by range."""

from __future__ import annotations

from dltensor.files.remote.base import RemotePlace


def remote_place(url: str) -> RemotePlace:
    scheme = url.partition("://")[0].lower()
    if scheme in ("http", "https"):
        from dltensor.files.remote.web import Web

        return Web(url)
    if scheme == "hf":
        from dltensor.files.remote.web import Hub

        return Hub()
    if scheme in ("s3", "s3a"):
        from dltensor.files.remote.s3 import S3

        return S3(url)
    from dltensor.files.remote.stores import Store

    return Store(url)
