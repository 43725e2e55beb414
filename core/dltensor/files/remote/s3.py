"""S3, through s3fs, with one layer of retries and with transfers in parts of our own.

botocore and s3fs would each repeat a failed request five times, inside our own attempts. Without
that, s3fs would start a whole upload again for one lost part. It also leaves the parts of an
interrupted transfer behind, where they are billed, and cannot copy more than 488 GiB.
"""

from __future__ import annotations

import contextlib
import mimetypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from dltensor.files.remote.stores import ObjectStore
from dltensor.model import limits
from dltensor.model.errors import DeniedError, IoError, UnsupportedError
from dltensor.model.lazy import require
from dltensor.threads import awaited, in_background, run_together

Result = TypeVar("Result")

# Tests shrink these. One request can copy 5 GiB, but would outlast its timeout.
UPLOAD_PART_BYTES, COPY_PART_BYTES = 16 << 20, 128 << 20
MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_NO_CREDENTIALS = "no AWS credentials were found; set AWS_PROFILE, or run `aws configure`"
_OBJECT_BYTES = limits.Limit("the size in bytes of a file on S3", MOST_PARTS * (5 << 30))


class S3Store(ObjectStore):
    """Where no credentials are found it reads unsigned, as a public bucket allows."""

    _is_unsigned = _is_output = False

    def _connect(self) -> Any:
        configured = require("fsspec.config", "reading a URL").conf.get("s3", {})
        settings = {"retries": {"total_max_attempts": 1}} | configured.get("config_kwargs", {})
        # These settings also keep the instance apart from the caller's own, in fsspec's cache.
        unsigned = {"anon": True} if self._is_unsigned else {}
        fs = self._file_system(use_listings_cache=False, config_kwargs=settings, **unsigned)
        fs.retries = 1
        return fs

    def call(self, doing: str, path: str, work: Callable[[], Result]) -> Result:
        def signed_or_not() -> Result:
            try:
                return work()
            except Exception as error:
                if type(error).__name__ != "NoCredentialsError":
                    raise
            if self._is_output:
                raise IoError(f"cannot write: {_NO_CREDENTIALS}", path)
            self._is_unsigned = True
            self.fs = self._connect()
            return work()

        try:
            return super().call(doing, path, signed_or_not)
        except DeniedError as denial:
            if self._is_unsigned:
                denial.detail += f"; {_NO_CREDENTIALS}"
            elif self._is_output and doing == "read":
                denial.detail = (
                    f"cannot write{denial.detail.removeprefix('cannot read')}; seeing what is "
                    "there already needs the permissions s3:ListBucket and s3:GetObject"
                )
            raise

    def check_writable(self, path: str) -> None:
        super().check_writable(path)
        self._is_output = True

    def is_folder(self, path: str) -> bool:
        """Go by the name if a reader may not list, since it may still get the files inside."""
        try:
            return super().is_folder(path)
        except DeniedError:
            if self._is_output or not path.lower().endswith(("/", ".zarr")):
                raise
            return True

    def names(self, folder: str) -> list[str]:
        try:
            return super().names(folder)
        except DeniedError as denial:
            if self._is_output:
                raise
            detail = f"{denial.detail}; listing a folder needs the permission s3:ListBucket"
            raise UnsupportedError(detail, folder) from None

    def _head_bucket(self, bucket: str) -> object:
        """Ask S3 itself, since older versions of `info` take an empty bucket for an absent one."""
        return self.fs.call_s3("head_bucket", Bucket=bucket)

    def names_starting(self, folder: str, prefix: str) -> list[str]:
        inner = self.inner(folder).rstrip("/")
        found = self.call("read", folder, lambda: self.fs.find(inner, prefix=prefix))
        return sorted({path[len(inner) + 1 :].partition("/")[0] for path in found})

    def remove(self, path: str) -> None:
        """Delete one object. A final slash is kept: consoles make such keys for folders."""
        self._request("remove", path, "delete_object", **self._address(path))

    def upload(self, local: str, path: str, shown_as: str) -> None:
        def body(start: int, stop: int) -> bytes:
            with open(local, "rb") as file:
                file.seek(start)
                return file.read(stop - start)

        def send(start: int, stop: int, **part: Any) -> Any:
            return self._request("write", shown_as, "upload_part", Body=body(start, stop), **part)

        size, kind = os.path.getsize(local), mimetypes.guess_type(path)[0]
        target = self._address(path) | ({"ContentType": kind} if kind else {})
        if size <= UPLOAD_PART_BYTES:
            self._request("write", shown_as, "put_object", Body=body(0, size), **target)
        else:
            self._multipart(target, shown_as, size, UPLOAD_PART_BYTES, send)

    def copy(self, source: str, target: str) -> None:
        """Copy in parts, else in one request, else through this machine: services differ."""
        origin, address = self._address(source), self._address(target)
        request = partial(self._request, "write", target, CopySource=origin)

        def send(start: int, stop: int, **part: Any) -> Any:
            span = f"bytes={start}-{stop - 1}"
            return request("upload_part_copy", CopySourceRange=span, **part)["CopyPartResult"]

        size = self.call("write", target, lambda: self.fs.size(self.inner(source)))
        in_parts = partial(self._multipart, address, target, size, COPY_PART_BYTES, send)
        at_once = partial(request, "copy_object", **address)
        for way in (in_parts, at_once) if size > COPY_PART_BYTES else (at_once,):
            try:
                way()
            except DeniedError:
                raise
            except IoError:
                continue
            return
        self._copy_through_here(source, target)

    def _multipart(
        self, target: dict[str, str], path: str, size: int, least: int, send: Callable[..., Any]
    ) -> None:
        _OBJECT_BYTES.check(size)
        step = max(least, -(-size // MOST_PARTS))
        begun = self._request("write", path, "create_multipart_upload", **target)
        upload = {"Bucket": target["Bucket"], "Key": target["Key"], "UploadId": begun["UploadId"]}

        def part(number: int, start: int) -> dict[str, Any]:
            work = partial(send, start, min(start + step, size), PartNumber=number, **upload)
            return {"PartNumber": number, "ETag": awaited(in_background(work))["ETag"]}

        try:
            jobs = [partial(part, *each) for each in enumerate(range(0, size, step), 1)]
            parts = {"Parts": run_together(jobs, _PARTS_AT_ONCE)}
            self._request(
                "write", path, "complete_multipart_upload", MultipartUpload=parts, **upload
            )
        except BaseException:
            with contextlib.suppress(Exception):
                self.fs.call_s3("abort_multipart_upload", **upload)
            raise

    def _address(self, path: str) -> dict[str, str]:
        bucket, key, _ = self.fs.split_path(self.inner(path))
        return {"Bucket": bucket, "Key": key + "/" * path.endswith("/")}

    def _request(self, doing: str, path: str, method: str, **fields: Any) -> Any:
        return self.call(doing, path, lambda: self.fs.call_s3(method, **fields))
