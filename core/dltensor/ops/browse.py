"""The questions that `dlt browse` asks of one open file, or of two side by side.

Threads may ask at once. A question that reads values takes `progress`, which may raise to stop it.
"""

from __future__ import annotations

import fnmatch
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from dltensor.analysis.findings import Finding, findings_of
from dltensor.analysis.heatmap import Picture, picture_of
from dltensor.analysis.preview import Histogram, histogram_of
from dltensor.analysis.stats import stats_of
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array, entry_of_points, load_points
from dltensor.arrays.views import Sliced, Transposed
from dltensor.engine.mover import Mover, Progress
from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.kernels.compare import subtracted
from dltensor.kernels.numbers import as_numbers
from dltensor.kernels.sparse import Points, aligned
from dltensor.model.box import Box
from dltensor.model.dtype import DTYPES, FLOAT64
from dltensor.model.errors import located
from dltensor.model.info import Shape, TensorInfo
from dltensor.model.lazy import NDArray
from dltensor.model.storage import COO, DENSE
from dltensor.ops.diff import Difference, differences_between, facing_names
from dltensor.ops.inspect import ORDERS, Inspection, Labels, describe
from dltensor.transforms import geometry
from dltensor.transforms.decode import decoded, still_encoded

A, B, GAP = "A", "B", "A - B"
_STEP = re.compile(r"[^./]*[./]?")


class Branch(NamedTuple):
    """A tensor, or all those whose names start with `path`. `label` is what its parent lacks."""

    label: str
    path: str
    names: list[str]
    nbytes: int

    @property
    def is_tensor(self) -> bool:
        return len(self.names) == 1


class Plane(NamedTuple):
    """The two axes of a tensor that are on screen, and the index `at` which each other is held.

    `stepping` is the held axis that `stepped` moves along.
    """

    shape: Shape
    axes: Shape
    at: Shape
    stepping: int = 0

    @staticmethod
    def of(shape: Shape) -> Plane:
        return Plane(shape, tuple(range(len(shape)))[-2:], (0,) * len(shape))

    @property
    def held(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.axes]

    @property
    def sides(self) -> tuple[int, int]:
        """The numbers of rows and of columns. A vector is one column."""
        rows, columns, *_ = *(self.shape[axis] for axis in self.axes), 1, 1
        return rows, columns

    def turned(self) -> Plane:
        """Return the plane of the next pair of axes."""
        pairs = list(itertools.permutations(range(len(self.shape)), len(self.axes)))
        turned = self._replace(axes=pairs[(pairs.index(self.axes) + 1) % len(pairs)])
        return turned._replace(stepping=min(turned.held, default=0))

    def along_next_axis(self) -> Plane:
        later = (axis for axis in self.held if axis > self.stepping)
        return self._replace(stepping=next(later, min(self.held, default=0)))

    def stepped(self, by: int) -> Plane:
        at = list(self.at)
        if self.held and self.shape[self.stepping]:
            at[self.stepping] = (at[self.stepping] + by) % self.shape[self.stepping]
        return self._replace(at=tuple(at))

    def selection(self, window: Box = (slice(None),) * 2) -> tuple[int | slice, ...]:
        shown = dict(zip(self.axes, window, strict=False))
        return tuple(shown.get(axis, at) for axis, at in enumerate(self.at))

    @property
    def is_turned(self) -> bool:
        return list(self.axes) != sorted(self.axes)


class Facts(NamedTuple):
    """What the headers say of a tensor. `sides` are those of A, B and A - B that can be shown."""

    infos: dict[str, TensorInfo]
    labels: Labels
    sides: list[str]
    scheme: str | None  # that of the encoding which it is a part of, if that is not decoded

    def shape_of(self, side: str) -> Shape:
        return self.infos[A if side == GAP else side].shape


class Summary(NamedTuple):
    histogram: Histogram
    findings: list[Finding]


class Browser:
    """One or two files, as they are stored or decoded. `verdicts` has what is known to differ."""

    def __init__(self, stored: Sequence[Contents], options: ReadOptions) -> None:
        self._stored, self.options = stored, options
        self._files = dict(zip((A, B), (decoded(each, options) for each in stored), strict=False))
        self._entries = {side: file.entries for side, file in self._files.items()}
        self.verdicts: dict[str, str] = {}
        self.tally: dict[str, int] = {}  # of the verdicts, once all have been compared
        self._branch_verdicts: dict[str, str] = {}
        self._dense = functools.lru_cache(2)(self._dense_entry)  # a sparse one holds its index
        if self.is_comparing:
            ours, theirs = facing_names(self._files[A], self._files[B])
            self._entries = {A: ours, B: theirs}
            self.verdicts |= dict.fromkeys(ours.keys() - theirs.keys(), "only in A")
            self.verdicts |= dict.fromkeys(theirs.keys() - ours.keys(), "only in B")
        self._all = self._entries.get(B, {}) | self._entries[A]

    @staticmethod
    def open(paths: Sequence[str], options: ReadOptions, resources: ExitStack) -> Browser:
        return Browser([open_contents(path, options, resources) for path in paths], options)

    def with_decoding_switched(self) -> Browser:
        options = self.options._replace(decode=not self.options.decode, stored=False)
        return Browser(self._stored, options)

    @property
    def is_comparing(self) -> bool:
        return B in self._files

    @property
    def paths(self) -> list[str]:
        return [each.path for each in self._stored]

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def overviews(self) -> list[Inspection]:
        pairs = zip(self._files.values(), self._stored, strict=True)
        return [describe(file, stored, list(file.entries.values())) for file, stored in pairs]

    def branches(self, prefix: str = "") -> list[Branch]:
        """Return what is one level below `prefix`. A level with only one branch is passed over."""
        groups: dict[str, list[Entry]] = {}
        for name, entry in self._all.items():
            if name.startswith(prefix) and (step := _STEP.match(name, len(prefix))):
                groups.setdefault(name[: step.end()], []).append(entry)
        return [_branch(prefix, entries) for entries in _in_order(groups)]

    def levels_to(self, name: str | None) -> list[list[Branch]]:
        """Return the branches of each level from the top down to a tensor, or else of the top."""
        levels = [self.branches()]
        while above := [b for b in levels[-1] if not b.is_tensor and name in b.names]:
            levels.append(self.branches(above[0].path))
        return levels

    def search(self, text: str) -> list[Branch]:
        """Return the tensors whose names have this text or glob in them, in any case."""
        glob, plain = re.compile(fnmatch.translate(f"*{text}*"), re.IGNORECASE), text.lower()
        found = (e for name, e in self._all.items() if plain in name.lower() or glob.match(name))
        return [_branch("", [entry]) for entry in sorted(found, key=ORDERS["name"])]

    def verdict(self, branch: Branch) -> str:
        """Return how a branch differs, or "same", or "" if that is not known yet."""
        if branch.is_tensor:
            return self.verdicts.get(branch.path, "")
        if branch.path not in (known := self._branch_verdicts):
            found = {self.verdicts.get(n, "") for n in branch.names}
            is_mixed = len(found) > 1 and found - {"", "same"}
            known[branch.path] = "differs" if is_mixed else min(found)
        return known[branch.path]

    def facts(self, name: str) -> Facts:
        found = {side: entries[name] for side, entries in self._entries.items() if name in entries}
        have_one_shape = len(found) == 2 and found[A].shape == found[B].shape
        schemes = (e.scheme for file in self._files.values() for e in still_encoded(file, {name}))
        infos = {side: entry.info for side, entry in found.items()}
        return Facts(
            infos,
            Labels.of(self._all[name]),
            [GAP] * have_one_shape + [*found],
            next(schemes, None),
        )

    def summary(self, name: str, side: str, bins: int, progress: Progress) -> Summary:
        with self._reading(name):
            entry = self._entry(name, side)
            stats = stats_of([entry], progress)
            return Summary(
                histogram_of(entry, bins, progress, stats[name]),
                findings_of([entry], stats, progress),
            )

    def first_of_note(self, name: str, side: str, progress: Progress) -> Shape | None:
        """Return the index of the first difference, or else of a NaN, an inf or an outlier."""
        if side == GAP:
            return next((each.first_index for each in self.compare([name], progress)), None)
        with self._reading(name):
            entries = [self._entry(name, side)]
            found = findings_of(entries, stats_of(entries, progress), progress)
        return next((each.first_index for each in found), None)

    def picture(
        self, name: str, side: str, plane: Plane, most: tuple[int, int], progress: Progress
    ) -> Picture:
        with self._reading(name):
            entry = self._entry(name, side)
            entry = geometry.sliced(entry, plane.selection()) if plane.held else entry
            entry = geometry.transposed(entry, (1, 0)) if plane.is_turned else entry
            return picture_of(entry, most, progress)

    def values(
        self, name: str, side: str, plane: Plane, window: Box, progress: Progress
    ) -> NDArray:
        """Read some rows and columns of a plane, as a matrix of numbers."""
        with self._reading(name):
            part = Sliced(self._dense(name, side).data, plane.selection(window))
            found = Mover(1, progress).read(name, Transposed(part) if plane.is_turned else part)
        shape = (*found.shape, 1, 1)[:2]
        return as_numbers(found.reshape(-1), part.dtype).reshape(shape)

    def compare(self, names: Sequence[str] | None, progress: Progress) -> list[Difference]:
        """Compare these tensors, or else all, and add to `verdicts`."""
        ours, theirs = self._entries[A], self._entries[B]
        are_all = names is None
        names = [name for name in names or ours if name in ours and name in theirs]
        with self._reading(names[0] if len(names) == 1 else None):
            found = differences_between([(ours[name], theirs[name]) for name in names], progress)
        verdicts = dict.fromkeys(names, "same") | {f.name: f"other {f.reason}" for f in found}
        if any(self.verdicts.get(name) != verdict for name, verdict in verdicts.items()):
            self.verdicts |= verdicts
            self._branch_verdicts = {}
        if are_all:
            self.tally = dict(Counter(self.verdicts.values()).most_common())
        return found

    @contextmanager
    def _reading(self, name: str | None) -> Iterator[None]:
        with ExitStack() as stack, located(name=name):
            for file in self._files.values():
                stack.enter_context(file.watching(name))
            yield

    def _entry(self, name: str, side: str) -> Entry:
        if side != GAP:
            dense_array(entry := self._entries[side][name]).check_readable()
            return geometry.unpacked(entry)
        a, b = (self._entry(name, each) for each in (A, B))
        dtype = DTYPES["complex128"] if "complex" in (a.dtype.kind, b.dtype.kind) else FLOAT64

        def gap(ours: NDArray, theirs: NDArray) -> NDArray:
            return subtracted(
                as_numbers(ours.reshape(-1), a.dtype), as_numbers(theirs.reshape(-1), b.dtype)
            )

        def subtract(_: Box, blocks: list[NDArray], out: NDArray) -> None:
            out[...] = gap(*blocks).reshape(out.shape)

        values = Map(subtract, [dense_array(a), dense_array(b)], dtype, a.shape, temporaries=48)
        dense = Entry(name, a.shape, values, dims=a.dims)
        if DENSE in (a.stype, b.stype):
            return dense
        positions, *sides = aligned(load_points(a), load_points(b))
        return entry_of_points(dense, COO, Points(positions, gap(*sides)))

    def _dense_entry(self, name: str, side: str) -> Entry:
        entry = self._entry(name, side)
        return entry if entry.stype == DENSE else entry.with_data(dense_array(entry))


def _in_order(groups: dict[str, list[Entry]]) -> list[list[Entry]]:
    return sorted(groups.values(), key=lambda entries: ORDERS["name"](entries[0]))


def _branch(prefix: str, entries: list[Entry]) -> Branch:
    names = [entry.name for entry in entries]
    path = names[0]
    if len(names) > 1:
        ends = zip(min(names), max(names), strict=False)
        shared = "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], ends))
        path = shared[: max(shared.rfind("."), shared.rfind("/")) + 1]
    return Branch(path[len(prefix) :], path, names, sum(entry.nbytes for entry in entries))
