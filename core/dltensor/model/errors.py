"""Every error that the library raises on purpose. `kind` is the word that JSON output uses."""

from __future__ import annotations

from typing import ClassVar, Self

from dltensor.model.urls import shown


class DltError(Exception):
    """The base of our errors. It reads as `path: "tensor": detail`, less the unknown parts."""

    kind: ClassVar[str] = "internal"

    def __init__(self, detail: str, path: str | None = None, name: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.path = path and shown(path)
        self.name = name

    def locate(self, path: str | None = None, name: str | None = None) -> Self:
        """Add the file or tensor, unless code nearer to the fault has already named it."""
        if self.path is None:
            self.path = path and shown(path)
        if self.name is None:
            self.name = name
        return self

    def __str__(self) -> str:
        tensor = None if self.name is None else f'"{self.name}"'
        return ": ".join(part for part in (self.path, tensor, self.detail) if part is not None)


class UsageError(DltError, ValueError):
    """The request itself is malformed or contradictory."""

    kind = "usage"


class NotFoundError(DltError):
    """A file, shard or tensor does not exist."""

    kind = "not_found"


class NoSuchNameError(NotFoundError, KeyError):
    """No tensor has that name."""


class NoSuchFileError(NotFoundError, FileNotFoundError):
    """No local file has that path."""


class MissingPartError(NotFoundError):
    """What was named exists, but a file that belongs to it does not."""


class UnknownFormatError(DltError):
    """The content is not a tensor file that we know."""

    kind = "unknown_format"


class TruncatedError(DltError):
    """The file ends before its own header says it should."""

    kind = "truncated"

    def __init__(
        self, detail: str, path: str | None = None, name: str | None = None, needed: int = 0
    ) -> None:
        super().__init__(detail, path, name)
        self._needed = needed  # the least size that the file must have, where that is known


class DamagedError(DltError):
    """The file contradicts itself or fails a checksum."""

    kind = "damaged"


class UnsupportedError(DltError):
    """The request is sound, but a format or device cannot do it without loss."""

    kind = "unsupported"


class ExchangeError(UnsupportedError, BufferError):
    """DLPack cannot describe the tensor, or a capsule holds what we cannot use."""


class LimitError(DltError):
    """One of the limits in `limits.py`, or the size of a memory, would be passed."""

    kind = "limit"


class MissingPackageError(DltError, ImportError):
    """An optional package is needed."""

    kind = "missing_package"


class CollisionError(DltError):
    """Two tensors would end up under one name."""

    kind = "collision"


class CastOverflowError(DltError, OverflowError):
    """A value does not fit the dtype that was asked for."""

    kind = "overflow"


class ExistsError(DltError):
    """The output is already there."""

    kind = "exists"


class IoError(DltError):
    """The operating system refused a read or a write."""

    kind = "io"


class DeniedError(IoError):
    """A server answered 403. S3 does so for an absent key too, to one who may not list."""


class DeviceError(DltError):
    """A device is absent, full, or failed."""

    kind = "device"


class located:
    """Name the file or tensor in any of our errors that passes through.

    A class, because it is entered for every tensor and a generator costs several times as much.
    """

    __slots__ = ("_name", "_path")

    def __init__(self, path: str | None = None, name: str | None = None) -> None:
        self._path, self._name = path, name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, DltError):
            error.locate(self._path, self._name)


def from_os_error(error: OSError, doing: str, path: str) -> DltError:
    """Return our error for a failed system call. `doing` is a verb such as "read"."""
    if isinstance(error, DltError):
        return error
    reason = error.strerror or str(error)
    return IoError(f"cannot {doing}: {reason[:1].lower()}{reason[1:]}", path)


def from_foreign_error(error: Exception) -> DltError:
    """Return our error for any exception. One that we did not foresee is an internal error."""
    if isinstance(error, DltError):
        return error
    if isinstance(error, MemoryError):
        return LimitError(f"out of memory. {error}".strip())
    if isinstance(error, OSError) and error.errno:
        return IoError(str(error.strerror), error.filename and str(error.filename))
    return DltError(f"internal error: {type(error).__name__}: {error}; --debug shows where")


def wrong_format(expected: str, head: bytes, advice: str = "") -> UnknownFormatError:
    """Return the error for a file that starts with `head`. `expected` is like "a GGUF file"."""
    return UnknownFormatError(f"not {expected}: it starts with {head[:12]!r}{advice}")
