"""`dltensor.open`: a file as a mapping of tensors that are read only when indexed."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Self, Unpack

from dltensor.files.descriptors import anchored
from dltensor.files.pipes import is_pipe
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.model import shared_names, urls
from dltensor.model.errors import IoError, UsageError
from dltensor.model.info import Metadata, Other
from dltensor.ops.lazy import LazyTensor, in_file
from dltensor.threads import cached_property, new_lock
from dltensor.transforms.decode import open_meant
from dltensor.transforms.select import no_such_tensor


class _Origin(NamedTuple):
    """How any process can open a file again. `path` is None for what can be read only once."""

    path: str | None
    options: ReadOptions
    opened_ns: int


def _lasting_path(path: str) -> str | None:
    """Return what `path` means whatever the working folder, or None for a pipe."""
    if path.startswith(shared_names.SCHEME) or urls.is_url(path):
        return path
    return None if is_pipe(path) else anchored(path)


def _open(path: str, options: ReadOptions, resources: ExitStack) -> Contents:
    return (open_meant if options.decode else open_contents)(path, options, resources)


def _digest(versions: list[object], contents: Contents) -> bytes:
    """Return a digest of the files' versions, and of the listing that was read from them."""
    import hashlib

    digest = hashlib.sha256(ascii(versions).encode())
    for entry in contents.entries.values():
        digest.update(ascii((entry.name, entry.dtype.name, entry.shape, entry.nbytes)).encode())
    return digest.digest()


class TensorFile(Mapping[str, LazyTensor]):
    """An open file, shard set or model folder. Threads may read from it at once.

    A pickle says where the file is and which version it was. The copy opens it at first use, not
    while being unpickled, where an error would kill a pool's worker rather than reach the caller.
    """

    def __init__(self, path: str | os.PathLike[str], **reading: Unpack[ReadKeywords]) -> None:
        path, options = os.fspath(path), ReadOptions.of(reading)
        with ExitStack() as resources:
            contents = _open(path, options, resources)
            self._origin = _Origin(_lasting_path(path), options, time.time_ns())
            self._resources = resources.pop_all()
        self._opened: Contents | None = contents
        self._versions = [source.version for source in contents.sources]
        self._lock, self._is_closed = new_lock(), False
        self.path: str = contents.path
        self.format: str = contents.format

    @cached_property
    def metadata(self) -> Metadata:
        return self._contents.flat_metadata()

    @cached_property
    def others(self) -> list[Other]:
        return self._contents.others

    @cached_property
    def _fingerprint(self) -> bytes:
        return _digest(self._versions, self._contents)

    @property
    def _contents(self) -> Contents:
        with self._lock:
            if self._opened is None:
                self._opened = self._reopen()
            return self._opened

    def _reopen(self) -> Contents:
        path, options, opened_ns = self._origin
        if self._is_closed or path is None:
            raise UsageError("the file has been closed", self.path)
        with ExitStack() as resources:
            contents = _open(path, options, resources)
            versions = [source.version for source in contents.sources]
            if _digest(versions, contents) != self._fingerprint:
                detail = "the file has changed since it was opened and pickled; open it again"
                raise IoError(detail, contents.path)
            for source in contents.sources:
                source.backdate(opened_ns)
            self._resources = resources.pop_all()
        return contents

    def __getstate__(self) -> dict[str, Any]:
        if self._origin.path is None:
            raise UsageError("cannot pickle what was read from a pipe; save it first", self.path)
        return {key: getattr(self, key) for key in ("path", "format", "_origin", "_fingerprint")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._opened, self._resources = None, ExitStack()
        self._lock, self._is_closed = new_lock(), False

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in (entries := self._contents.entries):
            raise no_such_tensor(str(name), entries).locate(self.path)
        return LazyTensor(in_file, self, name)

    def __contains__(self, name: object) -> bool:
        return name in self._contents.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.entries)

    def __len__(self) -> int:
        return len(self._contents.entries)

    def close(self) -> None:
        self._is_closed = True
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TensorFile {self.path!r}: {self.format}, {len(self)} tensors>"


def open(path: str | os.PathLike[str], **reading: Unpack[ReadKeywords]) -> TensorFile:
    """Read the headers of a file, shard index or model folder. No values are read yet.

    `path` may be a URL. `reading` takes the keywords of `ReadKeywords`, such as `decode=True`.
    """
    return TensorFile(path, **reading)
