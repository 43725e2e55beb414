"""What a user can tell a reader or a writer that the file or its name does not."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

from dltensor.model.errors import UsageError


class ReadKeywords(TypedDict, total=False):
    """The keywords of every function that opens a file. They mean what the flags mean."""

    from_format: str | None
    delimiter: str | None
    decimal: str | None
    header: bool | None
    raw: str | None
    raw_offset: int
    byte_order: Literal["little", "big"]


class ReadOptions(NamedTuple):
    """None means that the reader works it out. `raw` is `DTYPE:SHAPE`."""

    from_format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    raw: str | None = None
    raw_offset: int = 0
    byte_order: Literal["little", "big"] = "little"

    @staticmethod
    def of(keywords: ReadKeywords) -> ReadOptions:
        """From what a public function did not know as its own, where a misspelling also lands."""
        for stray in keywords.keys() - ReadOptions._fields:
            raise TypeError(f"got an unexpected keyword argument {stray!r}")
        return ReadOptions(**keywords)

    @property
    def format_name(self) -> str | None:
        """The format that the options name or imply."""
        if self.byte_order not in ("little", "big"):
            raise UsageError(f'--byte-order is "{self.byte_order}"; choose little or big')
        if self.raw is None and (self.raw_offset or self.byte_order == "big"):
            raise UsageError("--raw-offset and --byte-order go with --raw DTYPE:SHAPE")
        if self.raw is not None and self.from_format not in (None, "raw"):
            raise UsageError(f"--raw reads raw bytes, so --from cannot be {self.from_format}")
        return "raw" if self.raw is not None else self.from_format


class Compression(NamedTuple):
    codec: str
    level: int


class WriteOptions(NamedTuple):
    """`file_name` is the output's, without its folder, for formats whose suffixes differ in kind.

    `chunks` gives the trailing axes of a chunk; -1 is the whole axis.
    """

    file_name: str = ""
    compression: Compression | None = None
    chunks: tuple[int, ...] | None = None
