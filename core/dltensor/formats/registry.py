"""Every format, as one row. Detection, planning, `dlt formats` and the tests all read this."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from dltensor.arrays.entry import Carried
from dltensor.files.filesystem import Folder
from dltensor.files.isolation import rehearsed
from dltensor.formats import signatures
from dltensor.formats.base import (
    BaseWriter,
    Compression,
    Contents,
    Input,
    OpenFile,
    WriteOptions,
    import_format,
)
from dltensor.formats.signatures import (
    FolderSignature,
    Signature,
    confirmed,
    either,
    folder_with,
    matches,
    zip_holding,
)
from dltensor.model import limits
from dltensor.model.dtype import BLOCKS, NUMERIC, DType, dtypes_named
from dltensor.model.errors import DltError, UsageError
from dltensor.model.storage import COO, CSC, CSR, DENSE, ROW_SPARSE, StorageType


class Levels(NamedTuple):
    least: int
    usual: int
    most: int


class Format(NamedTuple):
    """What is known of a format without importing its module, `formats/builtin/NAME`.

    The fields from `dtypes` on say what writing can keep. Jobs ask the row, and name no format.
    """

    name: str
    title: str
    suffixes: tuple[str, ...]
    recognizes: Signature
    dtypes: frozenset[DType] = frozenset()  # none, for a format that is only read
    stypes: tuple[StorageType, ...] = (DENSE,)
    sparse_dtypes: frozenset[DType] | None = None  # where they are fewer than `dtypes`
    max_rank: int = limits.RANK.most
    one_tensor: bool = False
    metadata: Literal["none", "text", "typed"] = "none"
    keeps_ties: bool = False
    keeps_vectors: bool = False  # whether, from this format to itself, --dtype spares rank 1
    carries: tuple[Carried, ...] = ()  # what its writer takes from `Contents.opaque`
    scalars_beside_sparse: bool = True
    codecs: Mapping[str, Levels] = {}
    is_text: bool = False
    chunked: bool = False
    may_crash: Signature = (
        signatures.never
    )  # whether a C library, and not our code, parses the file
    shard_name: str = ""  # what loaders look for in a model folder, if the format can be sharded
    read_suffixes: tuple[str, ...] = ()  # kinds of the format that are read but not written
    store_marks: tuple[str, ...] = ()  # for a format that is a folder: it holds one of these files
    is_delimited: bool = False  # whether --delimiter, --decimal and --header apply
    is_headerless: bool = False  # whether reading needs to be told the dtype and shape
    marks_arguments: bool = False  # whether names start with "arg:" or "aux:"
    lone_sparse_format: str = ""  # the format that this suffix means for one nameless sparse matrix
    written_as: str = ""  # the format that reads what this one writes, if that is another
    module: str = ""  # the module that has its `read` and `Writer`, if it is not built in
    claims_folder: FolderSignature | None = None  # for a checkpoint that is a folder of ranks
    folder_module: str = ""  # the module that has its `read_folder`, if that is another

    @property
    def usual_suffix(self) -> str:
        """The first suffix, or that of the format whose suffix this one shares."""
        sharing = (row for row in FORMATS.values() if row.lone_sparse_format == self.name)
        return (self.suffixes or next(sharing).suffixes)[0]

    def read(self, file: Input) -> Contents:
        if self.written_as and FORMATS[self.written_as].recognizes(file):
            return FORMATS[self.written_as].read(file)
        read: Callable[[Input], Contents] = import_format(self.name, "reader", self.module).read
        warnings: list[str] = []
        with suppress(DltError):  # a reader that needs the zip meets the error itself
            if not self.is_headerless and file.archive:
                warnings += file.archive.warnings()
        if self.may_crash(file):
            contents = rehearsed(lambda source: read(file.through(source)), file.source)
        else:
            contents = read(file)
        contents.warnings += warnings
        inputs = [file, *file.neighbours]
        contents.format, contents.folder = self.name, file.folder
        contents.files[:0] = [each.path for each in inputs]
        contents.sources[:0] = [each.source for each in inputs]
        contents.file_nbytes += sum(each.source.size for each in inputs)
        return contents

    def read_folder(
        self, folder: Folder, names: list[str], open_file: OpenFile, *more: str
    ) -> Contents:
        reader = import_format(self.name, "reader", self.folder_module or self.module)
        contents: Contents = reader.read_folder(folder, names, open_file, *more)
        contents.format, contents.folder = self.name, folder
        return contents

    def read_store(self, folder: Folder) -> Contents:
        contents: Contents = import_format(self.name, "reader", self.module).read_store(folder)
        contents.format, contents.files = self.name, [folder.path]
        return contents

    def writer(self, contents: Contents, options: WriteOptions) -> BaseWriter:
        writer: BaseWriter = import_format(self.name, "writer", self.module).Writer(
            contents, options
        )
        return writer

    def compression(self, spec: str) -> Compression:
        """Parse `CODEC[:LEVEL]`."""
        codec, colon, level = spec.lower().partition(":")
        codec = "gzip" if codec in ("deflate", "zlib") else codec
        if not self.codecs:
            able = ", ".join(row.name for row in formats_with("codecs"))
            raise UsageError(f"{self.name} has no compression; these formats have: {able}")
        if codec not in self.codecs:
            raise UsageError(f'{self.name} has no codec "{codec}"; use {", ".join(self.codecs)}')
        least, usual, most = self.codecs[codec]
        if colon and level not in map(str, range(least, most + 1)):
            raise UsageError(f'the {codec} level is "{level}"; it must be {least} to {most}')
        return Compression(codec, int(level) if colon else usual)


_WHOLE = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_PLAIN = f"{_WHOLE} float16 bfloat16 float32 float64"
_COMPLEX = "complex64 complex128"
_FLOAT8 = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
_SUB_BYTE_FLOATS = "float6_e2m3fn float6_e3m2fn float4_e2m1fn"
_REAL = frozenset(dtype for dtype in NUMERIC if dtype.kind != "complex")
_ANY_LAYOUT = tuple(StorageType)
_GZIP = {"gzip": Levels(0, 6, 9)}
# gzip, zlib, bzip2, xz, LZMA, LZ4 and joblib's own, any of which may have a pickle in it.
_COMPRESSED = rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]|BZh|\xfd7zXZ|\x5d\0\0|\x04\x22\x4d\x18|ZF0x"

_VECS = (".fvecs", ".ivecs", ".bvecs", ".fbin", ".ibin", ".u8bin", ".i8bin")
_OF_COLUMNS = dtypes_named(f"{_WHOLE} float16 float32 float64")
_PLUGIN_GROUP, _DISTRIBUTED = "dltensor.formats", "dltensor.formats.distributed"

# Detection tries the rows in this order: suffixes of formats with no magic, long magic, guesses.
FORMATS = {
    row.name: row
    for row in (
        Format(
            "vecs",
            "Vectors of nearest-neighbour benchmarks",
            _VECS,
            lambda file: file.name.lower().endswith(_VECS),
            dtypes_named("int8 uint8 int32 float32"),
            max_rank=2,
            one_tensor=True,
        ),
        Format(
            "safetensors",
            "safetensors",
            (".safetensors", ".sft"),
            signatures.safetensors,
            dtypes_named(f"{_PLAIN} complex64 {_FLOAT8} {_SUB_BYTE_FLOATS}"),
            metadata="text",
            shard_name="model.safetensors",
        ),
        Format(
            "npy",
            "NumPy array",
            (".npy",),
            matches(b"\x93NUMPY"),
            NUMERIC,
            one_tensor=True,
            carries=("strings", "records"),
        ),
        Format(
            "mxnet",
            "MXNet NDArray lists and checkpoints",
            (".params", ".nd"),
            matches(rb"\x12\x01\0{6}"),
            dtypes_named(_PLAIN),
            stypes=(DENSE, CSR, ROW_SPARSE),
            scalars_beside_sparse=False,
            marks_arguments=True,
        ),
        Format(
            "tvm",
            "TVM parameter dictionaries",
            (".tvm",),
            matches(rb"\xb7\x9c\x04\x05\x4f\x8d\xe5\xf7"),
            dtypes_named(f"{_PLAIN} {_FLOAT8} float8_e3m4 float8_e4m3 float8_e4m3b11fnuz"),
        ),
        Format(
            "gguf",
            "GGUF, quantized or not",
            (".gguf",),
            matches(b"GGUF"),
            dtypes_named("int8 int16 int32 int64 float16 bfloat16 float32 float64") | BLOCKS,
            max_rank=4,
            keeps_vectors=True,  # llama.cpp needs its norms and biases in float32
            metadata="typed",
        ),
        Format(
            "dcp",
            "torch.distributed.checkpoint, and its sharded safetensors",
            (),
            lambda file: bool(re.fullmatch(rf".*\.distcp|{signatures.DCP_INDEX}", file.name)),
            module=f"{_DISTRIBUTED}.dcp",
            claims_folder=folder_with(rf".*\.distcp|{signatures.DCP_INDEX}|{signatures.DCP_SHARD}"),
        ),
        Format(
            "deepspeed",
            "DeepSpeed ZeRO, stages 1 to 3",
            (),
            signatures.never,
            module=f"{_DISTRIBUTED}.deepspeed",
            claims_folder=folder_with(f"latest|{signatures.ZERO_FILE}"),
        ),
        Format(
            "orbax",
            "Orbax checkpoints",
            (),
            signatures.never,
            module=f"{_DISTRIBUTED}.orbax",
            claims_folder=signatures.orbax,
        ),
        Format(
            "tensorflow",
            "TensorFlow checkpoints and SavedModels",
            (),
            signatures.tensorflow,
            claims_folder=folder_with(r"saved_model\.pb(txt)?|checkpoint|.*\.data-\d{5}-of-\d{5}"),
        ),
        Format(
            "torch",
            "PyTorch checkpoints, a file for each rank, and TorchScript",
            (".pt", ".pth", ".ckpt", ".bin", ".pth.tar"),
            either(
                zip_holding(r"(?!__MACOSX/)(.*/)?data\.pkl"),
                confirmed(matches(rb"\x80[\x02-\x05]|\(?L119547|.{257}ustar"), "torch"),
                confirmed(matches(_COMPRESSED), "torch"),
            ),
            dtypes_named(f"{_PLAIN} {_COMPLEX} complex32 {_FLOAT8} float4_e2m1fn"),
            stypes=(DENSE, CSR, CSC, COO),
            keeps_ties=True,
            shard_name="pytorch_model.bin",
            read_suffixes=(".pkl", ".pickle"),
            claims_folder=folder_with(signatures.RANK_FILE),
            folder_module=f"{_DISTRIBUTED}.dtensor",
        ),
        Format(
            "scipy",
            "SciPy sparse matrix (.npz with --to scipy)",
            (),
            confirmed(zip_holding(r"format\.npy"), "scipy"),
            dtypes_named(f"{_WHOLE} float32 float64 {_COMPLEX}"),
            stypes=(CSR, CSC, COO),
            one_tensor=True,
            codecs=_GZIP,
        ),
        Format(
            "npz",
            "NumPy archive, MXNet 2's included",
            (".npz",),
            either(zip_holding(r".*\.npy"), signatures.empty_zip),
            NUMERIC,
            stypes=_ANY_LAYOUT,
            codecs=_GZIP,
            carries=("strings", "records"),
            lone_sparse_format="scipy",
        ),
        Format(
            "zarr",
            "Zarr stores: v2 and v3 are read, v3 is written",
            (".zarr",),
            either(
                zip_holding(r"(.*/)?(zarr\.json|\.zarray|\.zgroup)"),
                lambda file: file.name in ("zarr.json", ".zarray", ".zgroup", ".zmetadata"),
            ),
            NUMERIC,
            stypes=_ANY_LAYOUT,
            metadata="typed",
            carries=("strings", "records", "null"),
            codecs={"zstd": Levels(1, 3, 22), "blosc": Levels(0, 5, 9), **_GZIP},
            chunked=True,
            store_marks=("zarr.json", ".zgroup", ".zarray"),
        ),
        Format(
            "mat",
            "MATLAB: v4 to v7.3 are read, v5 is written",
            (".mat",),
            matches(rb".{124}(\0[\x01\x02]IM|[\x01\x02]\0MI)"),
            dtypes_named(f"{_WHOLE} float32 float64 {_COMPLEX}"),
            stypes=(DENSE, CSC),
            sparse_dtypes=dtypes_named("bool float64 complex128"),
            max_rank=32,
            carries=("cells",),
            codecs=_GZIP,
            may_crash=signatures.hdf5,
        ),
        Format(
            "hdf5",
            "HDF5, with NetCDF-4, Keras and AnnData",
            (".h5", ".hdf5", ".hdf", ".h5ad"),
            either(zip_holding(r"(.*/)?model\.weights(_\d+)?\.h5"), signatures.hdf5),
            NUMERIC,
            stypes=_ANY_LAYOUT,
            max_rank=32,
            metadata="typed",
            keeps_ties=True,
            codecs={"gzip": Levels(0, 4, 9)},
            chunked=True,
            may_crash=lambda _: True,
            carries=("strings", "records", "null"),
            read_suffixes=(".keras",),
        ),
        Format(
            "netcdf",
            "NetCDF: versions 3 and 4 are read, 4 is written",
            (".nc", ".nc4"),
            matches(rb"CDF[\x01\x02\x05]"),
            dtypes_named(f"{_WHOLE} float32 float64"),
            max_rank=32,
            metadata="typed",
            carries=("strings",),
            codecs={"gzip": Levels(0, 4, 9)},
            chunked=True,
            written_as="hdf5",
        ),
        Format(
            "parquet",
            "Parquet: a tensor for each column",
            (".parquet",),
            matches(rb"PAR[1E][\x15\x19]"),
            _OF_COLUMNS,
            metadata="text",
            carries=("strings",),
            codecs={"snappy": Levels(0, 0, 0), "zstd": Levels(1, 3, 22), "gzip": Levels(1, 6, 9)},
        ),
        Format(
            "arrow",
            "Arrow and Feather 2: a tensor for each column",
            (".arrow", ".feather"),
            matches(rb"ARROW1\0\0|\xff{4}...\0[\x04-\x18]\0\0\0"),
            _OF_COLUMNS,
            metadata="text",
            carries=("strings",),
            codecs={"zstd": Levels(1, 3, 22), "lz4": Levels(1, 1, 12)},
            read_suffixes=(".arrows",),
        ),
        Format(
            "tiff",
            "TIFF: a stack of pages is one tensor",
            (".tif", ".tiff"),
            matches(rb"(?!.{128}DICM)(II[*+]\0|MM\0[*+])"),
            (_OF_COLUMNS - dtypes_named("bool")) | dtypes_named(_COMPLEX),
            one_tensor=True,
            metadata="typed",
        ),
        Format(
            "mtx",
            "Matrix Market",
            (".mtx", ".mtx.gz"),
            confirmed(matches(rb"(?i)\x1f\x8b|.{0,16}%.{0,3}M.?a.?t.?r.?i.?x"), "mtx"),
            NUMERIC,
            stypes=(DENSE, COO),
            max_rank=2,
            one_tensor=True,
            codecs=_GZIP,
            is_text=True,
        ),
        Format(
            "onnx",
            "ONNX: models are read, a single tensor is read and written",
            (".pb",),
            confirmed(matches(rb"[\x08\x0a\x10\x12\x3a\x42]"), "onnx"),
            dtypes_named(f"{_PLAIN} {_COMPLEX} {_FLOAT8} {_SUB_BYTE_FLOATS} int4 uint4 int2 uint2"),
            one_tensor=True,
            read_suffixes=(".onnx",),
        ),
        Format(
            "flax",
            "Flax msgpack",
            (".msgpack",),
            confirmed(matches(rb"[\x81-\x9f\xc7-\xc9\xd7\xd8\xdc-\xdf]"), "flax"),
            NUMERIC,
        ),
        Format(
            "csv",
            "CSV, TSV and numbers between blanks",
            (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz"),
            confirmed(signatures.not_a_zip, "csv"),
            _REAL,
            max_rank=2,
            one_tensor=True,
            codecs=_GZIP,
            is_text=True,
            is_delimited=True,
        ),
        Format(
            "raw",
            "Bare bytes (read with --raw DTYPE:SHAPE)",
            (".raw",),
            signatures.never,
            NUMERIC,
            one_tensor=True,
            is_headerless=True,
        ),
    )
}


def load_plugins() -> list[Format]:
    """Add the rows that other packages offer, and return those that are new.

    A scan takes about 50 ms, so it waits until the built-in rows have failed.
    """
    from importlib.metadata import entry_points

    new = []
    for point in entry_points(group=_PLUGIN_GROUP):
        try:
            row = point.load()
            row = row._replace(module=row.module or point.module)
        except Exception as error:
            raise UsageError(f'the plug-in "{point.value}" does not load: {error}') from error
        if FORMATS.setdefault(row.name, row) is row:
            new.append(row)
    return new


def format_named(name: str) -> Format:
    """Return a format by its name, or by one of its suffixes such as `h5`."""
    word = name.lower().lstrip(".")
    if found := FORMATS.get(word) or format_by_suffix(f".{word}"):
        return found
    if load_plugins():
        return format_named(name)
    raise UsageError(f'unknown format "{name}"; the formats are {", ".join(FORMATS)}')


def format_by_suffix(path: str) -> Format | None:
    name = path.lower().rstrip("/")
    return next((r for r in FORMATS.values() if name.endswith(r.suffixes + r.read_suffixes)), None)


def format_implied_by(path: str) -> Format | None:
    """Return the format of a path's suffix, unless that is `.bin`, which anything may have."""
    return format_by_suffix(path.removesuffix(".bin"))


def formats_with(feature: str) -> list[Format]:
    """Return the rows in which that field is set. The first is the one to suggest."""
    return [row for row in FORMATS.values() if getattr(row, feature)]
