"""Compares two files tensor by tensor, and points out renames and transposes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Unpack

from dltensor.analysis.compare import Comparer, Lookalike, Pair, find_lookalikes, transposing_axes
from dltensor.arrays.entry import Entry
from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions, as_text
from dltensor.formats.open import open_contents
from dltensor.formats.registry import format_implied_by, format_named
from dltensor.kernels.compare import DiffStats, Tolerance
from dltensor.model import urls
from dltensor.model.box import unravelled
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Metadata, Shape, TensorInfo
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


@dataclass(frozen=True)
class DiffReport:
    """`compared` counts the tensors found on both sides. `different` has the worst first.

    `lookalikes` pairs names of `only_in_a` and `only_in_b` whose content is equal. `not_compared`
    names the entries of either file that are not numeric tensors, and `different_metadata` the keys
    that both files have with unlike values. Neither affects `same`.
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

    def __bool__(self) -> bool:
        raise TypeError("a DiffReport is neither true nor false; ask it for .same")

    @property
    def same(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.different)

    def to_json(self) -> dict[str, Any]:
        """Return the record that `--json` prints. Long lists are iterators."""
        lists = {
            "different": map(Difference.to_json, self.different),
            "lookalikes": map(asdict, self.lookalikes),
        }
        return {"same": self.same} | vars(self) | lists


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Patterns = (),
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> DiffReport:
    """Compare every value of two files, in any formats. Exact unless given a tolerance.

    `rename` maps A's names. `include` and `exclude` match the names of both, old or new.
    """
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise UsageError("--atol and --rtol must be finite, and not below 0")
    paths, rules = [os.fspath(a), os.fspath(b)], [Rename.parse(rule) for rule in as_list(rename)]
    with ExitStack() as resources:
        options = ReadOptions.of(reading)
        files = [open_contents(path, _for(path, paths, options), resources) for path in paths]
        ours, theirs = _chosen(files[0], files[1], rules, included(include), exclude)
        if not ours and not theirs:
            raise UsageError("there are no tensors to compare")
        for path, side in zip(paths, (ours, theirs), strict=True):
            with located(path):
                for entry in side.values():
                    entry.check_readable()
        comparer, within = Comparer(threads, progress), Tolerance(atol, rtol)
        pairs = [Pair(entry, theirs[name]) for name, entry in ours.items() if name in theirs]
        different = list(_differences(pairs, comparer, within, ignore_dtype))
        only_a = [entry for name, entry in ours.items() if name not in theirs]
        only_b = [entry for name, entry in theirs.items() if name not in ours]
        lookalikes = find_lookalikes(only_a, only_b, progress)
        for file in files:
            file.check_unchanged()
    return DiffReport(
        a=urls.shown(paths[0]),
        b=urls.shown(paths[1]),
        compared=len(pairs),
        only_in_a=[entry.name for entry in only_a],
        only_in_b=[entry.name for entry in only_b],
        different=sorted(different, key=_badness, reverse=True),
        lookalikes=lookalikes,
        not_compared=list(dict.fromkeys(other.name for file in files for other in file.others)),
        different_metadata=_unlike_keys(*(file.flat_metadata() for file in files)),
    )


def _unlike_keys(a: Metadata, b: Metadata) -> list[str]:
    """Return the shared keys whose values differ even as text, which is all some formats hold."""
    return [k for k in a if k in b and a[k] != b[k] and as_text(a[k]) != as_text(b[k])]


def _for(path: str, paths: list[str], options: ReadOptions) -> ReadOptions:
    """Return a side's options. `--raw` and `--from` skip one whose suffix names another format."""
    if options.format_name is None:
        return options
    fitting = (None, format_named(options.format_name))
    needy = [p for p in paths if format_implied_by(urls.shown(p)) in fitting]
    return options if path in needy or not needy else ReadOptions()


def _chosen(
    a: Contents, b: Contents, rules: list[Rename], include: Patterns, exclude: Patterns
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    names = renamed(list(a.entries), rules)
    all_ours = {n: e.renamed(n) for n, e in zip(names, a.entries.values(), strict=True)}
    # Under its old name or its new, so that the flags of a conversion also serve to check it.
    known = dict(zip(a.entries, all_ours.values(), strict=True)) | b.entries | all_ours

    def named(patterns: Patterns) -> set[str]:
        return {known[name].name for each in as_list(patterns) for name in matching(each, known)}

    wanted = (named(include) or {*all_ours, *b.entries}) - named(exclude)
    ours, theirs = _only(wanted, all_ours), _only(wanted, b.entries)
    # A lone tensor faces the other file's lone tensor; if nameless, whichever one was picked.
    are_lone = len(a.entries) == len(b.entries) == 1
    if len(a.entries) == len(theirs) == 1 and (a.nameless or (are_lone and not ours)):
        ours = {name: entry.renamed(name) for name in theirs for entry in all_ours.values()}
    elif len(b.entries) == len(ours) == 1 and (b.nameless or are_lone):
        theirs = {name: entry for name in ours for entry in b.entries.values()}
    return ours, theirs


def _only(names: set[str], entries: dict[str, Entry]) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if name in names}


def _differences(
    pairs: list[Pair], comparer: Comparer, within: Tolerance, ignore_dtype: bool
) -> Iterator[Difference]:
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
        if gap.unequal:
            # A transpose keeps the norm.
            may_be = math.isclose(gap.norm_a, gap.norm_b, rel_tol=1e-2)
            axes = transposing_axes(pair, comparer, within) if may_be else None
            yield replace(_of_values(pair, gap), transposed=axes)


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
        relative_l2=gap.norm_gap / gap.norm_b if gap.norm_b else math.inf if gap.norm_gap else 0.0,
        cosine=min(max(gap.cosine, -1.0), 1.0) if gap.norm_a and gap.norm_b else None,
    )


def _badness(found: Difference) -> tuple[int, float, float]:
    """Rank shapes first, then NaN or inf against a number, then relative error, then dtypes."""
    if found.max_abs is None:
        return (3 if found.reason == "shape" else 0, 0, 0)
    if not math.isfinite(found.max_abs):
        return (2, found.count or 0, 0)
    return (1, found.relative_l2 or 0, found.max_abs)
