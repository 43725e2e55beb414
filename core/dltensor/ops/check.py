"""Reads every byte of a file, and says what is wrong, what passed and what was not checked."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Unpack

from dltensor.analysis.findings import first_index
from dltensor.analysis.items import NumberCounts, count_numbers
from dltensor.analysis.stats import StatsSink, nbytes_of_values, stored_values
from dltensor.arrays.base import Transfer
from dltensor.arrays.condensed import condensed
from dltensor.arrays.derived import Checked
from dltensor.arrays.entry import Entry, Opaque, find_ties
from dltensor.arrays.sparse import dense_array
from dltensor.engine.mover import Mover, Progress
from dltensor.formats.base import Contents, Input, ReadKeywords, ReadOptions
from dltensor.formats.foreign import ForeignFormatError
from dltensor.formats.safety.search import PickleSearch
from dltensor.formats.salvage import Salvage, blank_ends
from dltensor.model import urls
from dltensor.model.errors import (
    DltError,
    LimitError,
    MissingPartError,
    NotFoundError,
    UnsupportedError,
    located,
)
from dltensor.model.info import Other, Shape, index_text
from dltensor.model.lazy import np
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate, pluralize
from dltensor.transforms.decode import open_meant
from dltensor.transforms.select import Patterns, included, select_entries

PASSED, FAILED, NOT_CHECKED = "passed", "failed", "not_checked"
# These say nothing against the file, only that we could not look.
_OUR_SHORTCOMINGS = ("unsupported", "missing_package")
_NOT_ABOUT_THE_FILE = ("usage", "io", "internal")
_MOST_NAMED = 20
# The kinds of entry in which no NaN can lie.
_WITHOUT_NUMBERS = re.compile(r"file|strings?( tensor)?|(column of )?text.*|NetCDF dimension.*")


class Problem(NamedTuple):
    kind: str
    message: str
    name: str | None = None
    first_index: Shape | None = None  # of the first NaN, or else of the first inf


class Outcome(NamedTuple):
    status: str
    detail: str


@dataclass(repr=False)
class CheckReport:
    """`whole` names the tensors that were read to the end with no fault but non-finite values."""

    path: str
    format: str | None = None
    problems: list[Problem] = field(default_factory=list)
    checks: dict[str, Outcome] = field(default_factory=dict)
    whole: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    missing_nbytes: int | None = None
    foreign_globals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @staticmethod
    def of_crash(crash: DltError) -> CheckReport:
        report = CheckReport(crash.path or "")
        report.add(crash)
        report.checks = _summary([], [], {}, {}, report, is_sound=False, allow_nonfinite=False)
        report.checks["code"] = Outcome(NOT_CHECKED, "")
        return report

    def __bool__(self) -> bool:
        raise TypeError("a CheckReport is neither true nor false; ask it for .ok")

    def __repr__(self) -> str:
        kinds = abbreviate(list(dict.fromkeys(problem.kind for problem in self.problems)))
        verdict = "ok" if self.ok else f"{pluralize(len(self.problems), 'problem')} ({kinds})"
        return f"<CheckReport {self.path!r}: {verdict}, {pluralize(len(self.warnings), 'warning')}>"

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def is_inconclusive(self) -> bool:
        return not self.ok and all(problem.kind in _OUR_SHORTCOMINGS for problem in self.problems)

    def add(self, error: DltError, name: str | None = None) -> None:
        if error.kind in _NOT_ABOUT_THE_FILE:
            raise error
        where = "" if error.path in (None, self.path) else f"{error.path}: "
        kind = UnsupportedError.kind if isinstance(error, ForeignFormatError) else error.kind
        how = "not checked: " if kind in _OUR_SHORTCOMINGS else ""
        self.problems.append(Problem(kind, how + where + error.detail, name or error.name))

    def to_json(self) -> dict[str, Any]:
        problems = ({k: v for k, v in p._asdict().items() if v is not None} for p in self.problems)
        checks = {name: outcome._asdict() for name, outcome in self.checks.items()}
        return {"ok": self.ok} | vars(self) | {"problems": problems, "checks": checks}


class _Reading(StatsSink):
    """Notes its first fault, so that the other tensors still get read."""

    fault: DltError | None = None
    # Whether the parts of a sparse tensor each read well, though together they make no tensor.
    has_sound_parts = False

    def on_error(self, fault: DltError) -> None:
        self.fault, self.is_done = self.fault or fault, True


def check(
    path: str | os.PathLike[str],
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    allow_nonfinite: bool = False,
    strict: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> CheckReport:
    """Read every byte of a file, and judge the pickles in it or in its folder.

    A fault of the file is in the report. This raises only where the job cannot be done at all, as
    for a path that does not exist.

    Args:
        include: Globs of the only tensors to read.
        exclude: Globs of tensors to leave out.
        allow_nonfinite: NaN and inf are meant to be there.
        strict: Warnings, and code that is not checked, are problems too.
        threads: How many to use. By default the cores, up to 8.
        progress: Called with the bytes done and the bytes in all.
        reading: The keywords of `ReadKeywords`, such as `decode=True`.
    """
    path, options, include = os.fspath(path), ReadOptions.of(reading), included(include)
    report, salvage, pickles = CheckReport(urls.shown(path)), Salvage(), PickleSearch()

    def read(file: Input) -> Contents:
        pickles.add_file(file)
        return salvage.read(file)

    with ExitStack() as resources, located(path):
        try:
            contents = open_meant(path, options, resources, read)
        except DltError as error:
            if isinstance(error, NotFoundError) and not isinstance(error, MissingPartError):
                raise
            contents = Contents(faults=[error])
        report.format, report.missing_nbytes = contents.format or None, salvage.missing_nbytes
        for fault in contents.faults:
            report.add(fault)
        is_sound = report.ok
        names = [*contents.entries, *(name for name, o in contents.opaque.items() if o.items)]
        if names:
            names = select_entries({n: n for n in names}, include, exclude, contents.encodings)
        entries = [contents.entries[name] for name in names if name in contents.entries]
        readings = _read(entries, Mover(threads, progress, nbytes_of_values(entries)))
        for entry in entries:
            _judge(entry, readings[entry.name], report, allow_nonfinite, is_sound)
        opaque = {name: contents.opaque[name] for name in names if name not in contents.entries}
        counts = _read_items(opaque, report, allow_nonfinite)
        for fault in salvage.faults_of_the_rest() if len(entries) == len(contents.entries) else ():
            if is_sound and not any(fault.detail in problem.message for problem in report.problems):
                report.add(fault)
        report.warnings = [*contents.warnings, *(blank_ends(contents) if report.ok else ())]
        pickles.add_folder(path, resources)
        pickles.add_names(report.path, contents.foreign_globals)
        contents.check_unchanged()
    if is_sound and not contents.entries and not opaque:
        unread = (
            f"no tensors, and {pluralize(len(contents.others), 'other entry', 'other entries')}"
        )
        holds = f"{unread} that cannot be read" if contents.others else "nothing"
        report.warnings.append(f"{report.path} holds {holds}")
    others = [other for other in contents.others if other.name not in opaque]
    report.not_checked += (other.name for other in others)
    report.checks = _summary(entries, others, readings, counts, report, is_sound, allow_nonfinite)
    report.foreign_globals = sorted({*contents.foreign_globals, *pickles.foreign_globals})
    report.checks["code"] = _judge_code(pickles, report, is_sound)
    if strict:
        report.problems += (Problem("warning", warning) for warning in report.warnings)
    return report


def _judge_code(pickles: PickleSearch, report: CheckReport, is_sound: bool) -> Outcome:
    """Add a problem for each unsafe global, and a warning for what is not judged."""
    unsafe, doubtful = set[str](), dict[str, list[str]]()
    for place, trace in pickles.traces.items():
        unsafe.update(trace.unsafe)
        report.problems += (
            Problem("unsafe", f"{place}: loading it would use {name}, which {harm}")
            for name, harm in trace.unsafe.items()
        )
        doubts = sorted(trace.doubts)
        if names := abbreviate(sorted(trace.unjudged), _MOST_NAMED):
            doubts.insert(0, f"it uses {names}, which may do more than build data")
        if doubts:
            doubtful.setdefault(abbreviate(doubts), []).append(place)
    for why, places in doubtful.items():
        verb = "is" if len(places) == 1 else "are"
        report.warnings.append(f"{abbreviate(places)} {verb} not known to be safe to load: {why}")
    if unsafe:
        return Outcome(FAILED, abbreviate(sorted(unsafe)))
    if doubtful:
        return Outcome(NOT_CHECKED, "not known to be safe to load; see the warnings")
    detail = "its pickles only build data" if pickles.traces else "no pickle found"
    return Outcome(PASSED, detail) if is_sound else Outcome(NOT_CHECKED, "")


def _read(entries: list[Entry], mover: Mover) -> dict[str, _Reading]:
    ties, readings = find_ties(entries), dict[str, _Reading]()

    def transfers() -> Iterator[Transfer]:
        for entry in entries:
            if entry.name in ties:
                continue
            try:
                dense_array(entry).check_readable()
                (values,) = condensed(stored_values(entry)[0])
                values.check_written()
            except LimitError as refusal:  # the headers were sound, so this is only our limit
                readings[entry.name] = _Reading(entry.data, 0, sampled=False)
                readings[entry.name].on_error(UnsupportedError(refusal.detail))
            except DltError as fault:
                readings[entry.name] = _Reading(entry.data, 0, sampled=False)
                readings[entry.name].on_error(fault)
            else:
                readings[entry.name] = _Reading(values, 0, sampled=False)
                yield Transfer(entry.name, values, readings[entry.name])

    mover(transfers())
    for entry in entries:
        if entry.stype != DENSE and (fault := readings[entry.name].fault):
            is_worth_reading = fault.kind not in _OUR_SHORTCOMINGS and not entry.read_error
            readings[entry.name].has_sound_parts = is_worth_reading and _reads_well(entry, mover)
    return {entry.name: readings[ties.get(entry.name, entry.name)] for entry in entries}


def _read_items(
    opaque: dict[str, Opaque], report: CheckReport, allow_nonfinite: bool
) -> dict[str, NumberCounts]:
    """Read strings, records and cells. One with a fault counts no numbers."""
    counts = dict.fromkeys(opaque, NumberCounts())
    for name, found in opaque.items():
        assert found.items
        try:
            values, nan, inf = counts[name] = count_numbers(found.items, found.shape or ())
        except DltError as fault:
            report.add(fault, name)
            report.not_checked += [name] * (fault.kind in _OUR_SHORTCOMINGS)
            continue
        report.whole.append(name)
        if (nan or inf) and not allow_nonfinite:
            report.problems.append(Problem("nonfinite", _nonfinite_text(values, nan, inf), name))
    return counts


def _reads_well(entry: Entry, mover: Mover) -> bool:
    """Return whether each part of a tensor can be read by itself, and matches its checksum."""
    stored = (p.inputs[0] if isinstance(p, Checked) else p for p in entry.parts.values())
    parts = [(part, _Reading(part, 0, sampled=False)) for part in stored]
    mover(Transfer(entry.name, part, reading) for part, reading in parts)
    return not any(reading.fault for _, reading in parts)


def _judge(
    entry: Entry, reading: _Reading, report: CheckReport, allowed: bool, is_sound: bool
) -> None:
    name = entry.name
    if fault := reading.fault:
        if fault.kind in _OUR_SHORTCOMINGS:
            report.not_checked.append(name)
        if fault.kind != "truncated" or is_sound:
            report.add(fault, name)
        elif report.problems[0].name != name:
            report.problems.append(Problem(fault.kind, "cut off", name))
        return
    report.whole.append(name)
    found = reading.stats.moments
    if (found.nan or found.inf) and not allowed:
        text = _nonfinite_text(found.size, found.nan, found.inf)
        index = first_index(replace(entry, markers=()), np.isnan if found.nan else np.isinf)
        if index:
            which = (
                "" if found.nan + found.inf == 1 else f" the first {'NaN' if found.nan else 'inf'}"
            )
            text += f",{which} at {index_text(index)}"
        if found.nan and any(map(math.isnan, entry.markers)):
            text += "; NaN is its declared marker of missing values (see --allow-nonfinite)"
        report.problems.append(Problem("nonfinite", text, name, index))


def _nonfinite_text(values: int, nan: int, inf: int) -> str:
    counts = [f"{n:,} {word}" for n, word in ((nan, "NaN"), (inf, "inf")) if n]
    return f"{' and '.join(counts)} in {pluralize(values, 'value')}"


def _summary(
    entries: list[Entry],
    others: list[Other],
    readings: dict[str, _Reading],
    counts: dict[str, NumberCounts],
    report: CheckReport,
    is_sound: bool,
    allow_nonfinite: bool,
) -> dict[str, Outcome]:
    whole, unread = set(report.whole), set(report.not_checked)

    def outcome(among: Iterable[Entry | str], detail: str, whole: set[str] = whole) -> Outcome:
        names = {each if isinstance(each, str) else each.name for each in among}
        if failed := len(names - whole - unread):
            return Outcome(FAILED, f"in {failed:,} of {pluralize(len(names), 'tensor')}")
        if skipped := len(names - whole):
            return Outcome(
                NOT_CHECKED, f"{skipped:,} of {pluralize(len(names), 'tensor')} not read"
            )
        return Outcome(PASSED, detail)

    unnamed = [problem for problem in report.problems if problem.name is None]
    status = (
        PASSED if is_sound and not unnamed else NOT_CHECKED if report.is_inconclusive else FAILED
    )
    checks = {"structure": Outcome(status, report.format or "")}
    if not entries and not is_sound:
        return checks | dict.fromkeys(("data", "checksums", "finite"), Outcome(NOT_CHECKED, ""))
    rest = f"; {pluralize(len(others), 'other entry', 'other entries')} not read" * bool(others)
    also = f" and {pluralize(len(counts), 'other entry', 'other entries')}" * bool(counts)
    read = f"{pluralize(len(entries), 'tensor')}{also} read to the end{rest}"
    checks["data"] = outcome([*entries, *counts], read)

    guarded = [entry for entry in entries if entry.data.checksum]
    kinds = ", ".join(sorted({entry.data.checksum or "" for entry in guarded}))
    checks["checksums"] = outcome(
        guarded, kinds, whole | {name for name, each in readings.items() if each.has_sound_parts}
    )
    bare = sum(bool(entry.data.size) and not entry.data.checksum for entry in entries)
    if checks["checksums"].status == PASSED and (bare or not guarded):
        some = f"{bare:,} of {len(entries):,} tensors have none" if guarded else "the file has none"
        checks["checksums"] = Outcome(
            NOT_CHECKED,
            f"{some}, so a changed value would not show" if entries else "there are no tensors",
        )
    if sparse := [entry for entry in entries if entry.stype != DENSE]:
        checks["sparse_indices"] = outcome(sparse, pluralize(len(sparse), "tensor"))

    found = [counts[n] if n in counts else readings[n].stats.moments for n in report.whole]
    odd = sum(bool(moments.nan or moments.inf) for moments in found)
    detail = f"NaN or inf in {pluralize(odd, 'tensor')}" if odd else "no NaN or inf"
    if odd and not allow_nonfinite:
        checks["finite"] = Outcome(FAILED, detail)
    elif odd or len(whole) < len(entries) + len(counts):
        checks["finite"] = Outcome(
            NOT_CHECKED, f"{detail}, allowed" if odd else "not all were read"
        )
    elif not all(_WITHOUT_NUMBERS.fullmatch(other.kind) for other in others):
        checks["finite"] = Outcome(NOT_CHECKED, f"{detail} in the tensors{rest}")
    else:
        checks["finite"] = Outcome(PASSED, detail)
    for name, (status, detail) in checks.items() if not is_sound else ():
        if status == PASSED:  # tensors may have been lost together with their names
            checks[name] = Outcome(NOT_CHECKED, f"{detail}, of those that were found")
    return checks
