"""Makes tensors on a device, from shapes or like those of a file, and can save them.

Each generated value depends only on the seed, the tensor's name and the value's position.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import MemoryArray, Zeros
from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.kernels import sparse
from dltensor.kernels.cast import Caster, Overflow
from dltensor.kernels.numbers import range_of
from dltensor.memory.devices import backend_for
from dltensor.memory.resources import ParallelRandom, ResourceManager, ResourceRequest
from dltensor.model.box import Box, runs
from dltensor.model.dtype import COMPLEX_HALVES, FLOAT32, INT64, NUMERIC, DType
from dltensor.model.errors import (
    CastOverflowError,
    CollisionError,
    DltError,
    UnsupportedError,
    UsageError,
    located,
)
from dltensor.model.info import Change, Shape, TensorInfo, checked_shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSR, DENSE, ROW_SPARSE, StorageType
from dltensor.ops.convert.destination import Destination
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.plan import Request, make_plan
from dltensor.ops.convert.run import ConvertReport, run_plan
from dltensor.ops.placement import LoadReport, Placement, entry_of_tensor, memory_nbytes
from dltensor.tensor.pass_resource import ARG, AUX
from dltensor.transforms.select import Patterns, select_entries

WORDS = ("zeros", "ones", "uniform", "normal", "arange")

# Values drawn from one random stream. Changing it changes what every seed gives.
_RUN = 1 << 16
# Random integers stay small, so that they can stand in for ids.
_HIGHEST_RANDOM_INTEGER = 127
_DEFAULT_DENSITY = 0.01
# Choosing and sorting positions takes a few int64 arrays of their length on the host.
_HOST_BYTES_PER_POSITION = 64


def parse_fill(text: str) -> str | complex:
    word = text.strip().lower()
    if word in WORDS:
        return {"zeros": 0, "ones": 1}.get(word, word)
    for number_type in (int, float, complex):
        try:
            number: complex = number_type(word)
        except ValueError:
            continue
        is_too_wide = isinstance(number, int) and not -(1 << 63) <= number < 1 << 64
        return float(word) if is_too_wide else number
    raise UsageError(f'--fill is "{text}"; give a number, or one of {", ".join(WORDS)}')


def filled(
    fill: str | complex, name: str, dtype: DType, shape: Shape, random: ParallelRandom, sparse: bool
) -> Array:
    """Return a lazy array of `fill` values, or raise now if they would not fit the dtype.

    For `sparse` data, random integers are never zero.
    """
    if dtype not in NUMERIC:
        raise UnsupportedError(f"{dtype} does not hold plain numbers, so it cannot be filled")
    if not isinstance(fill, str):
        value = _cast(np.array([fill]), dtype)
        if not value.view(np.uint8).any():
            return Zeros(dtype, shape)
        return MemoryArray(np.broadcast_to(value[0], shape), dtype)
    if fill == "arange":
        _cast(np.array([0, max(math.prod(shape) - 1, 0)], INT64.carrier), dtype)
        return _Generated(dtype, shape, lambda run, n: _cast(np.arange(n) + run * _RUN, dtype))

    def draw(run: int, count: int) -> NDArray:
        return _random(random.get_parallel_random(run, name), fill, dtype, count, sparse)

    return _Generated(dtype, shape, draw)


def _cast(values: NDArray, dtype: DType, overflow: Overflow = "error") -> NDArray:
    out = np.empty(len(values), dtype.carrier)
    try:
        Caster(DType.parse(values.dtype), dtype, overflow)(values, out)
    except CastOverflowError as error:  # without the advice, which is for `convert`
        raise CastOverflowError(f"--fill: {error.detail.partition(';')[0]}") from None
    return out


def _random(
    generator: np.random.Generator, fill: str, dtype: DType, count: int, nonzero: bool
) -> NDArray:
    if dtype.kind == "complex":
        halves = _random(generator, fill, COMPLEX_HALVES[dtype], 2 * count, nonzero)
        return halves.view(dtype.carrier)
    if dtype.kind != "float":
        largest = 1 if dtype.kind == "bool" else int(range_of(dtype).high)
        high = min(largest, _HIGHEST_RANDOM_INTEGER)
        return _cast(generator.integers(min(nonzero, high), high + 1, count, np.int16), dtype)
    draw = generator.random if fill == "uniform" else generator.standard_normal
    values = draw(count, dtype=np.float64 if dtype.bits == 64 else np.float32)
    if dtype.bits >= 32:
        return values
    values = _cast(values, dtype, "saturate")
    if fill == "uniform":  # rounding can reach 1, and the pattern before it is the next value down
        patterns, one = (v.view(f"u{dtype.itemsize}") for v in (values, _cast(np.ones(1), dtype)))
        np.minimum(patterns, one - 1, out=patterns)
    return values


class _Generated(Array):
    """Values that `make(run, count)` computes in runs. All but the last are `_RUN` long."""

    def __init__(self, dtype: DType, shape: Shape, make: Callable[[int, int], NDArray]) -> None:
        super().__init__(dtype, shape)
        self._make = make

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        _, length, starts = runs(box, self.shape)
        for row, start in zip(out.reshape(-1, length), starts, strict=True):
            for first in range(start - start % _RUN, start + length, _RUN):
                values = self._make(first // _RUN, min(_RUN, self.size - first))
                wanted = values[max(start - first, 0) : start + length - first]
                row[max(first - start, 0) :][: len(wanted)] = wanted


class AllocRequest(NamedTuple):
    """The options of `dlt alloc`."""

    specs: Sequence[str] = ()
    like: str | None = None
    include: Patterns = ()
    exclude: Patterns = ()
    device: str = "cpu"
    fill: str | None = None
    seed: int = 0
    stype: str | None = None
    density: float | None = None
    output: Destination | None = None
    threads: int | None = None
    progress: Progress | None = None

    def run(self) -> tuple[LoadReport, ConvertReport | None]:
        changes: list[Change] = []
        infos = self._infos(changes)
        backend, manager = backend_for(self.device), ResourceManager(self.device, self.seed)
        random = manager.request(ResourceRequest.PARALLEL_RANDOM)
        placeholders = [self._placeholder(info, random) for info in infos]
        backend.check_room(sum(map(memory_nbytes, placeholders)))
        positions = sum(entry.data.shape[0] for entry in placeholders if entry.stype != DENSE)
        backend_for("cpu").check_room(_HOST_BYTES_PER_POSITION * positions)
        self._save(placeholders, dry_run=True)

        started = time.perf_counter_ns()
        placement = Placement([_with_positions(entry, random) for entry in placeholders], backend)
        placement.fill(self.threads, self.progress)
        report = placement.report
        report.elapsed_ns = time.perf_counter_ns() - started
        saved = self._save([entry_of_tensor(*item) for item in report.tensors.items()], False)
        report.changes = changes + (saved.changes if saved else [])
        return report, saved

    def _infos(self, changes: list[Change]) -> list[TensorInfo]:
        if not self.specs and self.like is None:
            raise UsageError("give a shape such as w=1024x768:f16, or --like PATH")
        if self.like is None and (self.include or self.exclude):
            raise UsageError("-i and -x choose among the tensors of --like, which was not given")
        stype = None if self.stype is None else StorageType.parse(self.stype)
        infos = [] if self.like is None else self._infos_like(self.like, stype, changes)
        for number, spec in enumerate(self.specs):
            info = parse_spec(spec, str(number))
            with located(name=info.name):
                sparse.check_layout(stype or DENSE, info.shape, info.dtype)
            infos.append(replace(info, name=self._name(info.name), stype=stype or DENSE))
        names: set[str] = set()
        for info in infos:
            if info.name in names:
                raise CollisionError("two tensors have this name", name=info.name)
            names.add(info.name)
        if self.density is not None and not 0 <= self.density <= 1:
            raise UsageError(f"--density is {self.density}; it must be from 0 to 1")
        if self.density is not None and all(info.stype == DENSE for info in infos):
            raise UsageError("--density needs a sparse tensor; add --stype csr or another")
        return infos

    def _name(self, name: str) -> str:
        """Mark a tensor as an argument unless it is named `aux:`, if the output marks them."""
        is_marked = self.output is not None and self.output.format.marks_arguments
        return ARG + name if is_marked and not name.startswith((ARG, AUX)) else name

    def _infos_like(
        self, path: str, stype: StorageType | None, changes: list[Change]
    ) -> list[TensorInfo]:
        with ExitStack() as resources, located(path):
            try:
                entries = open_contents(path, ReadOptions(), resources).entries
            except DltError as error:
                if "--" in error.detail:
                    error.detail += "; --like cannot, so first `dlt convert` it with that"
                raise
            infos = [entry.info for entry in select_entries(entries, self.include, self.exclude)]
        for at, info in enumerate(infos):
            if info.dtype.kind == "block":
                changes.append(
                    Change("dequantized", f"float32 in place of {info.dtype}", info.name)
                )
                info = infos[at] = replace(info, dtype=FLOAT32, nbytes=FLOAT32.nbytes(info.size))
            if stype in (None, info.stype):
                continue
            try:
                sparse.check_layout(stype, info.shape, info.dtype)
                infos[at] = replace(info, stype=stype, stored=None)
            except UnsupportedError as error:
                changes.append(Change("stype", f"left as {info.stype}: {error.detail}", info.name))
        return infos

    def _placeholder(self, info: TensorInfo, random: ParallelRandom) -> Entry:
        """Return the entry with zeros in place of its indices, so that it takes no memory yet."""
        name, shape, stype = info.name, info.shape, info.stype
        fill = parse_fill(self.fill or ("zeros" if stype == DENSE else "uniform"))
        with located(name=name):
            if stype == DENSE:
                return Entry.dense(name, filled(fill, name, info.dtype, shape, random, False))
            row = shape[1:] if stype == ROW_SPARSE else ()
            choices = shape[0] if stype == ROW_SPARSE else info.size
            count = round((_DEFAULT_DENSITY if self.density is None else self.density) * choices)
            if self.density is None and info.stored is not None:
                count = info.stored // max(math.prod(row), 1)
            count = min(count, choices)
            data = filled(fill, name, info.dtype, (count, *row), random, True)
        indices = Zeros(INT64, (len(shape), count) if stype == COO else (count,))
        lines = shape[0 if stype == CSR else -1]
        indptr = Zeros(INT64, (lines + 1,)) if stype.is_compressed else None
        return Entry(name, shape, data, stype, indices, indptr)

    def _save(self, entries: list[Entry], dry_run: bool) -> ConvertReport | None:
        if self.output is None:
            return None
        if dry_run:  # only to raise errors early; sparse entries have no indices yet
            entries = [entry for entry in entries if entry.stype == DENSE]
            if not entries:
                return None
        contents = Contents(entries={entry.name: entry for entry in entries})
        try:
            plan = make_plan(Request(self.output), [contents])
        except DltError as error:
            cause, _, advice = error.detail.partition("; ")
            if "-" in advice:  # it names flags of `convert`
                error.detail = f"{cause}; change its NAME=SHAPE:DTYPE, or write another format"
            raise
        return run_plan(plan, Executor(self.threads), self.progress, dry_run)


def parse_spec(spec: str, default_name: str) -> TensorInfo:
    """Parse `[NAME=]SHAPE[:DTYPE]`, where SHAPE is like `1024x768`, or the word `scalar`."""
    name, equals, rest = spec.rpartition("=")
    dims, colon, dtype_name = rest.partition(":")
    dims = dims.strip().lower()
    if (equals and not name) or not re.fullmatch(r"scalar|[0-9]{1,19}([x,×][0-9]{1,19})*", dims):
        raise UsageError(f'"{spec}" is not [NAME=]SHAPE[:DTYPE], as in w=1024x768:f16')
    dtype = DType.parse(dtype_name) if colon else FLOAT32
    with located(name=name or None):
        shape = checked_shape(map(int, re.findall("[0-9]+", dims)))
    return TensorInfo(name or default_name, dtype, shape, dtype.nbytes(math.prod(shape)))


def _with_positions(entry: Entry, random: ParallelRandom) -> Entry:
    """Choose where the stored values go, in memory proportional to their number."""
    if entry.stype == DENSE:
        return entry
    count = entry.data.shape[0]
    choices = entry.shape[0] if entry.stype == ROW_SPARSE else math.prod(entry.shape)
    generator = random.get_parallel_random(0, f"positions of {entry.name}")
    positions = generator.choice(choices, count, replace=False, shuffle=False).astype(np.int64)
    positions.sort()
    parts = {"indices": positions}
    if entry.stype != ROW_SPARSE:
        points = sparse.Points(positions, np.zeros(count, np.uint8))
        parts = sparse.parts_of_points(entry.stype, entry.shape, points)
    indptr = MemoryArray(parts["indptr"]) if "indptr" in parts else None
    return replace(entry, indices=MemoryArray(parts["indices"]), indptr=indptr)
