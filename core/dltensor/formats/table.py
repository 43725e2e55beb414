"""Every format, as one row. Detection, planning, `dlt formats` and the tests all read this."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from dltensor.formats.base import Compression, Contents, Input, Writer
from dltensor.model import limits
from dltensor.model.dtype import NUMERIC, DType, dtypes_named
from dltensor.model.errors import UsageError
from dltensor.model.storage import CSR, DENSE, ROW_SPARSE, StorageType

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


class Levels(NamedTuple):
    least: int
    usual: int
    most: int


class Format(NamedTuple):
    """`name` is also the module's. The fields from `dtypes` on say what writing can keep."""

    name: str
    title: str
    suffixes: tuple[str, ...]
    recognizes: Callable[[Input], bool]
    dtypes: frozenset[DType]
    stypes: tuple[StorageType, ...] = (DENSE,)
    max_rank: int = limits.RANK.most
    one_tensor: bool = False
    metadata: Literal["none", "text", "typed"] = "none"
    keeps_ties: bool = False
    scalars_beside_sparse: bool = True
    codecs: Mapping[str, Levels] = {}

    def read(self, file: Input) -> Contents:
        contents: Contents = importlib.import_module(f"dltensor.formats.{self.name}").read(file)
        contents.format, contents.file_nbytes = self.name, file.source.size
        contents.files = [file.path]
        return contents

    def writer(self, contents: Contents, compression: Compression | None) -> Writer:
        module = importlib.import_module(f"dltensor.formats.{self.name}")
        writer: Writer = module.Writer(contents, compression)
        return writer

    def compression(self, spec: str) -> Compression:
        """Parse `CODEC[:LEVEL]`."""
        codec, colon, level = spec.lower().partition(":")
        codec = "gzip" if codec in ("deflate", "zlib") else codec
        if not self.codecs:
            able = ", ".join(row.name for row in FORMATS.values() if row.codecs)
            raise UsageError(f"{self.name} has no compression; these formats have: {able}")
        if codec not in self.codecs:
            raise UsageError(f'{self.name} has no codec "{codec}"; use {", ".join(self.codecs)}')
        least, usual, most = self.codecs[codec]
        if colon and level not in map(str, range(least, most + 1)):
            raise UsageError(f'the {codec} level is "{level}"; it must be {least} to {most}')
        return Compression(codec, int(level) if colon else usual)


def _is_safetensors(file: Input) -> bool:
    # There is no magic: the sign is a believable length, and then the start of a JSON object.
    return file.head[5:8] == bytes(3) and bool(re.match(rb'\s*\{\s*("|\}|$)', file.head[8:]))


def _is_npz(file: Input) -> bool:
    if file.archive is None:
        return False
    members = file.archive.members
    return not members or any(member.filename.endswith(".npy") for member in members)


def _is_hdf5(file: Input) -> bool:
    offset = 0
    while offset + len(HDF5_MAGIC) <= file.source.size:  # a user block may come first
        if file.source.read(offset, len(HDF5_MAGIC)) == HDF5_MAGIC:
            return True
        offset = offset * 2 or 512
    return False


def _starts_with(magic: bytes) -> Callable[[Input], bool]:
    return lambda file: file.head.startswith(magic)


_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"

# Detection tries the rows in this order.
FORMATS = {
    row.name: row
    for row in (
        Format(
            "safetensors",
            "safetensors files, shard indexes and model folders",
            (".safetensors", ".sft"),
            _is_safetensors,
            dtypes_named(
                f"{_PLAIN} complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
                "float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn"
            ),
            metadata="text",
        ),
        Format(
            "npy", "NumPy array", (".npy",), _starts_with(b"\x93NUMPY"), NUMERIC, one_tensor=True
        ),
        Format(
            "mxnet",
            "MXNet NDArray lists and checkpoints",
            (".params", ".nd"),
            _starts_with(b"\x12\x01" + bytes(6)),
            dtypes_named(_PLAIN),
            stypes=(DENSE, CSR, ROW_SPARSE),
            scalars_beside_sparse=False,
        ),
        Format(
            "npz",
            "NumPy archive, MXNet 2's included",
            (".npz",),
            _is_npz,
            NUMERIC,
            stypes=tuple(StorageType),
            codecs={"gzip": Levels(0, 6, 9)},
        ),
        Format(
            "hdf5",
            "HDF5",
            (".h5", ".hdf5", ".hdf"),
            _is_hdf5,
            NUMERIC,
            stypes=tuple(StorageType),
            max_rank=32,
            metadata="typed",
            keeps_ties=True,
            codecs={"gzip": Levels(0, 4, 9)},
        ),
    )
}


def format_named(name: str) -> Format:
    """A format by its name, or by one of its suffixes such as `h5`."""
    word = name.lower().lstrip(".")
    if found := FORMATS.get(word) or format_by_suffix(f".{word}"):
        return found
    raise UsageError(f'unknown format "{name}"; the formats are {", ".join(FORMATS)}')


def format_by_suffix(path: str) -> Format | None:
    return next((row for row in FORMATS.values() if path.lower().endswith(row.suffixes)), None)
