"""Compares two files tensor by tensor, and points out renames and transposes."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, Unpack

from dltensor.analysis.compare import Comparer, Lookalike, Pair, find_lookalikes, transposing_axes
from dltensor.analysis.compare_labels import OtherDifference, labels_of, unlike_keys, unlike_others
from dltensor.analysis.stats import stats_of
from dltensor.arrays.entry import Entry, Opaque
from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.formats.registry import format_implied_by, format_named
from dltensor.kernels.compare import DiffStats, Tolerance
from dltensor.model import urls
from dltensor.model.box import unravelled
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Shape, TensorInfo
from dltensor.transforms.decode import decoded, open_meant, stored_notes
from dltensor.transforms.select import Patterns, Rename, as_list, included, matching, renamed


@dataclass(frozen=True)
class Difference:
    """One tensor that is in both files and differs. The figures are None unless values do.

    `count` is of the values beyond the tolerance, and `first_index` the first of them.
    `max_abs` is NaN where a NaN faces a number. `relative_l2` is |a - b| / |b|; it and `cosine`
    are over the places where both are finite. `transposed` gives axes that make A equal B.
    """

    name: str
    reason: Literal["values", "shape", "dtype"]
    a: TensorInfo
    b: TensorInfo
    count: int | None = None
    first_index: Shape | None = None
    max_abs: float | None = None
    relative_l2: float | None = None
    cosine: float | None = None
    transposed: Shape | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"a": self.a.to_json(), "b": self.b.to_json()}


class SupportsArray(Protocol):
    """A numpy array, a lazy tensor, an `MXTensor`, or a tensor of another library."""

    @property
    def shape(self) -> Any: ...


# A path or URL, a mapping of names to tensors, or one tensor.
Compared: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | SupportsArray"
_OBJECTS = "(the classes and settings of pickled objects)"


@dataclass(frozen=True, repr=False)
class DiffReport:
    """`compared` counts the tensors found on both sides. `different` has the worst first.

    `lookalikes` pairs names of `only_in_a` and `only_in_b` whose content is equal.
    `different_others` has the strings, records and other entries that differ, and `not_compared`
    names those whose values cannot be read on both sides. `different_metadata` has the keys of the
    attributes, dimension names and metadata that differ, and `unmatched_metadata` the file's own
    keys that one side lacks. These affect `same` only if `strict`. `relative_l2` is |A - B| / |B|
    over all the float tensors compared, if the values of any differ.
    """

    a: str
    b: str
    compared: int
    only_in_a: list[str]
    only_in_b: list[str]
    different: list[Difference]
    lookalikes: list[Lookalike]
    not_compared: list[str]
    different_metadata: list[str]
    different_others: list[OtherDifference] = field(default_factory=list)
    unmatched_metadata: list[str] = field(default_factory=list)
    strict: bool = False
    warnings: list[str] = field(default_factory=list)
    relative_l2: float | None = None

    def __bool__(self) -> bool:
        raise TypeError("a DiffReport is neither true nor false; ask it for .same")

    def __repr__(self) -> str:
        lists = ("different", "only_in_a", "only_in_b", "different_others", "different_metadata")
        found = (f", {len(names):,} {key}" for key in lists if (names := getattr(self, key)))
        verdict = "same" if self.same else "not the same"
        return f"<DiffReport {verdict}: {self.compared:,} compared{''.join(found)}>"

    @property
    def same(self) -> bool:
        unlike = self.different_metadata or self.unmatched_metadata or self.different_others
        strictly = self.strict and (unlike or self.not_compared)
        return not (self.only_in_a or self.only_in_b or self.different or strictly)

    def to_json(self) -> dict[str, Any]:
        """Return the record that `--json` prints. Long lists are iterators."""
        lists = {
            "different": map(Difference.to_json, self.different),
            "lookalikes": map(asdict, self.lookalikes),
            "different_others": map(asdict, self.different_others),
        }
        return {"same": self.same} | vars(self) | lists


def diff(
    a: Compared,
    b: Compared,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    strict: bool = False,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Patterns = (),
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> DiffReport:
    """Compare every value of `a` and `b`. Each is a path, a mapping of tensors, or one tensor.

    Args:
        atol: The absolute tolerance. With none, values must be equal.
        rtol: The tolerance relative to the value in `b`.
        ignore_dtype: Compare the values of tensors whose dtypes differ.
        strict: Unlike metadata, and any entry that is not compared, is a difference too.
        include: Globs of the only tensors to compare. They match the names of both, old or new.
        exclude: Globs of tensors to leave out.
        rename: Rules such as "s/OLD/NEW/", for the names in `a`.
        threads: How many to use. By default the cores, up to 8.
        progress: Called with the bytes done and the bytes in all.
        reading: The keywords of `ReadKeywords`, such as `decode=True`.
    """
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise UsageError("--atol and --rtol must be finite, and not below 0")
    rules = [Rename.parse(rule) for rule in as_list(rename)]
    named = [os.fspath(side) for side in (a, b) if isinstance(side, str | os.PathLike)]
    with ExitStack() as resources:
        options = ReadOptions.of(reading)
        paths, files = zip(*(_opened(x, named, options, resources) for x in (a, b)), strict=True)
        side_a, side_b = _chosen(files[0], files[1], rules, included(include), exclude)
        ours, theirs = side_a.entries, side_b.entries
        if not (ours or theirs or side_a.readable or side_b.readable):
            raise UsageError("there are no tensors to compare")
        for path, side in zip(paths, (ours, theirs), strict=True):
            with located(path):
                for entry in side.values():
                    entry.check_readable()
        comparer, within = Comparer(threads, progress), Tolerance(atol, rtol)
        pairs = [Pair(entry, theirs[name]) for name, entry in ours.items() if name in theirs]
        gaps: dict[str, DiffStats] = {}
        different = list(_differences(pairs, comparer, within, ignore_dtype, gaps))
        overall = _overall(pairs, different, gaps, progress)
        different_others = list(unlike_others(side_a.others, side_b.others, within))
        only_a = [entry for name, entry in ours.items() if name not in theirs]
        only_b = [entry for name, entry in theirs.items() if name not in ours]
        lookalikes = find_lookalikes(only_a, only_b, progress)
        for file in files:
            file.check_unchanged()
    different_metadata, unmatched_metadata = unlike_keys(
        labels_of(files[0], side_a.names_facing(side_b)),
        labels_of(files[1], side_b.names_facing(side_a)),
    )
    # A reader shows an object's tensors, and not always its class or its other attributes.
    has_objects = not include and any(file.foreign_globals for file in files)
    read = side_a.readable & side_b.readable
    unread = (name for name in side_a.others | side_b.others if name not in read)
    warnings = [warning for file in files for warning in file.warnings]
    warnings += (*stored_notes(files[0], side_a.names), *stored_notes(files[1], side_b.names))
    return DiffReport(
        a=urls.shown(paths[0]),
        b=urls.shown(paths[1]),
        compared=len(pairs),
        only_in_a=[entry.name for entry in only_a],
        only_in_b=[entry.name for entry in only_b],
        different=sorted(different, key=_badness, reverse=True),
        lookalikes=lookalikes,
        not_compared=[*unread, *[_OBJECTS] * has_objects],
        different_metadata=different_metadata,
        unmatched_metadata=unmatched_metadata,
        different_others=different_others,
        relative_l2=overall,
        strict=strict,
        warnings=list(dict.fromkeys(warnings)),
    )


def _opened(
    side: Any, paths: list[str], options: ReadOptions, resources: ExitStack
) -> tuple[str, Contents]:
    if isinstance(side, str | os.PathLike):
        path = os.fspath(side)
        return path, open_meant(path, _for(path, paths, options), resources)
    from dltensor.ops.in_memory import contents_of

    is_named = isinstance(side, Mapping) and not hasattr(side, "tocoo")  # as SciPy's dok has
    contents = (
        contents_of(side) if is_named else replace(contents_of({"array": side}), nameless=True)
    )
    return contents.path or "(in memory)", decoded(contents, options)


def _for(path: str, paths: list[str], options: ReadOptions) -> ReadOptions:
    """Return a side's options. `--raw` and `--from` skip one whose suffix names another format."""
    if options.format_name is None:
        return options
    fitting = (None, format_named(options.format_name))
    needy = [p for p in paths if format_implied_by(urls.shown(p)) in fitting]
    return (
        options
        if path in needy or not needy
        else ReadOptions(decode=options.decode, stored=options.stored)
    )


class _Side(NamedTuple):
    """What is compared of one file. `names` maps its own names to those that are compared."""

    entries: dict[str, Entry]
    names: dict[str, str]
    others: dict[str, Opaque]

    @staticmethod
    def of(file: Contents, names: dict[str, str], others: set[str]) -> _Side:
        entries = {n: file.entries[o].renamed(n) for o, n in names.items() if o in file.entries}
        # In a nameless file, they are parts of the one tensor, such as columns.
        kinds = {
            names.get(o.name, o.name): file.opaque.get(o.name, Opaque(o.kind))
            for o in file.others
            if o.name in names
            or (o.name not in file.opaque and (file.nameless or o.name in others))
        }
        return _Side(entries, names, kinds)

    @property
    def readable(self) -> set[str]:
        return {name for name, found in self.others.items() if found.items}

    def names_facing(self, other: _Side) -> dict[str, str]:
        facing = other.entries.keys() | other.others.keys()
        return {old: new for old, new in self.names.items() if new in facing}


def _chosen(
    a: Contents, b: Contents, rules: list[Rename], include: Patterns, exclude: Patterns
) -> tuple[_Side, _Side]:
    in_a, in_b = [*a.entries, *a.opaque], [*b.entries, *b.opaque]
    new_names = dict(zip(in_a, renamed(in_a, rules), strict=True))
    others = [o.name for file in (a, b) for o in file.others if o.name not in file.opaque]
    # Under its old name or its new, so that the flags of a conversion also serve to check it.
    known = new_names | {name: name for name in (*in_b, *new_names.values(), *others)}
    aliases = {alias: [name] for alias, name in known.items()}
    for each in (*a.encodings, *b.encodings):
        present = [result.name for result in each.results] if each.is_decoded else each.parts
        for alias in {each.name, *each.parts} - known.keys():
            aliases.setdefault(alias, []).extend(known[name] for name in present if name in known)

    def named(patterns: Patterns) -> set[str]:
        found = (alias for each in as_list(patterns) for alias in matching(each, aliases))
        return {name for alias in found for name in aliases[alias]}

    wanted = (named(include) or {*new_names.values(), *in_b, *others}) - named(exclude)
    ours = {old: new for old, new in new_names.items() if new in wanted}
    theirs = {name: name for name in in_b if name in wanted}
    # A lone tensor faces the other file's lone tensor; if nameless, whichever one was picked.
    all_a, all_b = list(a.entries) or in_a, list(b.entries) or in_b
    picked_a, picked_b = [n for n in all_a if n in ours], [n for n in all_b if n in theirs]
    are_lone = len(all_a) == len(all_b) == 1
    if len(all_a) == len(picked_b) == 1 and (a.nameless or (are_lone and not picked_a)):
        ours[all_a[0]] = picked_b[0]
    elif len(all_b) == len(picked_a) == 1 and (b.nameless or are_lone):
        theirs[all_b[0]] = ours[picked_a[0]]
    return _Side.of(a, ours, wanted), _Side.of(b, theirs, wanted)


def facing_names(a: Contents, b: Contents) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Return each file's tensors, under the names by which `diff` pairs them."""
    ours, theirs = _chosen(a, b, [], (), ())
    return ours.entries, theirs.entries


def differences_between(pairs: list[tuple[Entry, Entry]], progress: Progress) -> list[Difference]:
    """Compare exactly, whatever the dtypes. Equal values of unlike dtypes differ by `dtype`."""
    facing = [Pair(*pair) for pair in pairs]
    found = list(_differences(facing, Comparer(None, progress), Tolerance(), True, {}))
    names = {each.name for each in found}
    unlike = ((a, b) for a, b in pairs if a.dtype != b.dtype and a.name not in names)
    return found + [Difference(a.name, "dtype", a.info, b.info) for a, b in unlike]


def _differences(
    pairs: list[Pair],
    comparer: Comparer,
    within: Tolerance,
    ignore_dtype: bool,
    gaps: dict[str, DiffStats],
) -> Iterator[Difference]:
    """Yield each pair that differs, and put in `gaps` the measures of those whose bits do."""
    comparable = []
    for pair in pairs:
        a, b = pair
        fits = ignore_dtype or a.dtype == b.dtype
        if a.shape != b.shape:
            axes = transposing_axes(pair, comparer, within) if fits else None
            yield Difference(a.name, "shape", a.info, b.info, transposed=axes)
        elif not fits:
            yield Difference(a.name, "dtype", a.info, b.info)
        else:
            comparable.append(pair)
    doubtful = comparer.not_identical(comparable)
    for pair, gap in zip(doubtful, comparer.measure(doubtful, within), strict=True):
        gaps[pair.a.name] = gap
        if gap.unequal:
            # A transpose keeps the norm.
            axes = transposing_axes(pair, comparer, within) if gap.has_like_norms else None
            yield replace(_of_values(pair, gap), transposed=axes)


def _overall(
    pairs: list[Pair],
    different: list[Difference],
    gaps: dict[str, DiffStats],
    progress: Progress | None,
) -> float | None:
    """Return the relative error of all float tensors together. Equal ones are read once more."""
    unlike = {found.name for found in different if found.reason != "values"}
    floats = [
        b for _, b in pairs if not b.dtype.is_integer and b.dtype != "bool" and b.name not in unlike
    ]
    total = functools.reduce(
        DiffStats.plus, (gaps[b.name] for b in floats if b.name in gaps), DiffStats()
    )
    if not total.squares_gap:
        return None
    equal = stats_of([b for b in floats if b.name not in gaps], progress)
    moments = (found.moments for found in equal.values())
    squares = sum(m.finite * (Fraction(m.mean) ** 2 + Fraction(m.std) ** 2) for m in moments)
    return total._replace(squares_b=total.squares_b + squares).relative_l2


def _of_values(pair: Pair, gap: DiffStats) -> Difference:
    a, b = pair
    return Difference(
        a.name,
        "values",
        a.info,
        b.info,
        count=gap.unequal,
        first_index=unravelled(gap.first or 0, a.shape),
        max_abs=gap.max_abs,
        relative_l2=gap.relative_l2,
        cosine=gap.cosine,
    )


def _badness(found: Difference) -> tuple[int, float, float]:
    """Rank shapes first, then NaN or inf against a number, then relative error, then dtypes."""
    if found.max_abs is None:
        return (3 if found.reason == "shape" else 0, 0, 0)
    if not math.isfinite(found.max_abs):
        return (2, found.count or 0, 0)
    return (1, found.relative_l2 or 0, found.max_abs)
