"""Says what is in a file. Reads only headers, unless hashes or statistics are asked for."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from dltensor.analysis.model_summary import ModelSummary, summarize
from dltensor.arrays.entry import Entry, find_ties
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.model import limits
from dltensor.model.box import c_strides
from dltensor.model.device import CPU
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Metadata, Other, TensorInfo
from dltensor.model.units import pluralize, size_text
from dltensor.ops.narrow import open_included
from dltensor.transforms.decode import decoded, stored_notes
from dltensor.transforms.select import Patterns, included, select_entries

if TYPE_CHECKING:
    from dltensor.analysis.findings import Finding
    from dltensor.analysis.stats import Stats
    from dltensor.engine.mover import Progress
    from dltensor.kernels.stats import Moments
    from dltensor.model.dlpack import DLTensor

_PACKING = {"scale_factor", "add_offset"}
_MOST_PARTS = 8


class Labels(NamedTuple):
    """A tensor's axis names and attributes."""

    dims: tuple[str | None, ...] | None = None
    attributes: Mapping[str, Any] = {}

    @staticmethod
    def of(entry: Entry) -> Labels:
        return Labels(entry.dims, {name: found.plain for name, found in entry.attributes.items()})

    @property
    def units(self) -> str:
        """The attribute `units`, with a caveat if the values are packed."""
        units, is_packed = self.attributes.get("units"), _PACKING & self.attributes.keys()
        return f"{units}{' once decoded' if is_packed else ''}" if isinstance(units, str) else ""


@dataclass(frozen=True, repr=False)
class Inspection:
    """What a file holds. `hashes`, `stats` and `descriptors` are by name, if they were asked for.

    `findings` come with `stats`, and say what stands out in them.
    `ties` maps a name to the earlier tensor whose stored values it shares, and `unreadable` to why
    it cannot be read. `unselected` counts the tensors that `include` and `exclude` left out,
    or is 0 where a remote file was listed only in part.
    """

    path: str
    format: str
    file_count: int
    file_nbytes: int | None
    ranks: int | None
    metadata: Metadata
    tensors: list[TensorInfo]
    unselected: int
    others: list[Other]
    foreign_globals: list[str]
    warnings: list[str]
    ties: dict[str, str]
    unreadable: dict[str, str]
    model: ModelSummary
    labels: dict[str, Labels]
    hashes: dict[str, str | None] | None = None
    stats: dict[str, Stats] | None = None
    findings: list[Finding] | None = None
    descriptors: dict[str, dict[str, DLTensor]] | None = None

    def figure(self, key: str) -> dict[str, float]:
        """Return one of `FIGURES` for each tensor that has it. This needs `stats`."""
        moments = ((name, found.moments) for name, found in (self.stats or {}).items())
        return {name: FIGURES[key](m) for name, m in moments if m.finite or key == "nan"}

    @property
    def parts(self) -> dict[str, int]:
        """The bytes under each first step of the names, such as `model` and `optimizer`.

        It is empty unless the names fall into a few such parts.
        """
        nbytes = Counter[str]()
        for info in self.tensors:
            part = info.name.partition(".")[0].partition("/")[0]
            nbytes[part] += 0 if info.name in self.ties else info.nbytes
            if len(nbytes) > _MOST_PARTS:
                return {}
        return dict(nbytes.most_common()) if 1 < len(nbytes) < len(self.tensors) else {}

    def __repr__(self) -> str:
        tensors, parameters = pluralize(len(self.tensors), "tensor"), self.model.parameters
        return f"<Inspection {self.path!r}: {self.format}, {tensors}, {parameters:,} values>"

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "format": self.format,
            "file_count": self.file_count,
            "file_nbytes": self.file_nbytes,
            "ranks": self.ranks,
            "metadata": self.metadata,
            "tensors": self._tensor_records(),
            "others": [other._asdict() for other in self.others],
            "parts": self.parts,
            "foreign_globals": self.foreign_globals,
            "warnings": self.warnings,
            **self.model.to_json(),
            **({} if self.findings is None else {"findings": (f._asdict() for f in self.findings)}),
        }

    def _tensor_records(self) -> Iterator[dict[str, Any]]:
        for info in self.tensors:
            record = info.to_json() | self.labels.get(info.name, Labels())._asdict()
            if info.name in self.ties:
                record["tied_to"] = self.ties[info.name]
            if info.name in self.unreadable:
                record["unreadable"] = self.unreadable[info.name]
            if self.stats is not None:
                record["stats"] = self.stats[info.name].to_json(info)
            if self.hashes is not None:
                record["sha256"] = self.hashes[info.name]
                if record["sha256"] is None:
                    record["note"] = NOT_HASHED
            if self.descriptors is not None:
                from dltensor.model.dlpack import parts_to_json

                record |= parts_to_json(self.descriptors[info.name])
            yield record


ORDERS: dict[str, Callable[[Entry], Any]] = {
    "size": lambda entry: -entry.nbytes,
    # With numbers in their own order, so that layer 2 comes before layer 10.
    "name": lambda entry: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), entry.name),
}
FIGURES: dict[str, Callable[[Moments], float]] = {
    "min": lambda found: found.low,
    "max": lambda found: found.high,
    "absmax": lambda found: max(-found.low, found.high),
    "mean": lambda found: found.mean,
    "std": lambda found: found.std,
    "zeros": lambda found: found.zeros / found.size,
    "nan": lambda found: found.nan + found.inf,
}
NOT_HASHED = f"not hashed: the dense form passes {size_text(limits.HASH_DENSE_BYTES)}"


def inspect(
    path: str | os.PathLike[str],
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    sort: str | None = None,
    hash: bool = False,
    stats: bool = False,
    dlpack: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> Inspection:
    """Say what is in a file, folder or URL. Only `hash` and `stats` read its values.

    Args:
        include: Globs of the only tensors to list.
        exclude: Globs of tensors to leave out.
        sort: "name", "size", or a figure of `stats`: "min", "max", "absmax", "mean", "std",
            "zeros" or "nan". By default the order is the file's.
        hash: Give each tensor's SHA-256, in the result's `hashes`.
        stats: Give each tensor's statistics, in the result's `stats`.
        dlpack: Give each tensor's DLPack descriptor, in the result's `descriptors`.
        progress: Called with the bytes done and the bytes in all.
        reading: The keywords of `ReadKeywords`, such as `decode=True`.
    """
    path = os.fspath(path)
    if sort is not None and sort not in (*ORDERS, *FIGURES):
        raise UsageError(f'--sort is "{sort}"; choose from {", ".join([*ORDERS, *FIGURES])}')
    stats = stats or sort in FIGURES
    with ExitStack() as resources, located(path):
        options, include = ReadOptions.of(reading), included(include)
        stored = open_included(path, options, resources, include, exclude)
        contents = decoded(stored, options)
        entries = select_entries(contents.entries, include, exclude, contents.encodings)
        report = describe(contents, stored, entries)
        if hash or stats:
            resources.enter_context(contents.watching())
            for entry in entries if report.unreadable else ():
                entry.check_readable()
        if hash:
            from dltensor.analysis.hashing import sha256_of

            report = replace(report, hashes=sha256_of(entries, progress))
        if stats:
            from dltensor.analysis.findings import findings_of
            from dltensor.analysis.stats import stats_of

            figures = stats_of(entries, progress)
            untied = [entry for entry in entries if entry.name not in report.ties]
            report = replace(report, stats=figures, findings=findings_of(untied, figures))
            report.warnings.extend(stored_notes(contents, {entry.name for entry in entries}))
    if sort in ORDERS:
        report.tensors[:] = (entry.info for entry in sorted(entries, key=ORDERS[sort]))
    elif sort:
        found = report.figure(sort)
        sign = 1 if sort == "min" else -1
        report.tensors.sort(
            key=lambda info: (info.name not in found, sign * found.get(info.name, 0))
        )
    return (
        replace(report, descriptors={e.name: _descriptors(e) for e in entries})
        if dlpack
        else report
    )


def describe(contents: Contents, stored: Contents, entries: list[Entry]) -> Inspection:
    """Say what the headers do of some entries. `stored` is the contents before decoding."""
    read_errors = ((entry.name, entry.read_error) for entry in entries)
    losses = [
        f'"{entry.name}": {loss}'
        for entry in entries
        for part in entry.parts.values()
        if (loss := part.missing_parts())
    ]
    return Inspection(
        path=contents.path,
        format=contents.format,
        file_count=len(contents.files) or 1,
        file_nbytes=contents.file_nbytes or None,
        ranks=contents.ranks,
        metadata=contents.flat_metadata(),
        ties=find_ties(entries),
        tensors=[entry.info for entry in entries],
        unselected=0 if stored.skipped else len(contents.entries) - len(entries),
        others=contents.others,
        foreign_globals=contents.foreign_globals,
        warnings=[*contents.warnings, *losses],
        unreadable={name: read_error.detail for name, read_error in read_errors if read_error},
        model=summarize(contents, stored, entries),
        labels={e.name: Labels.of(e) for e in entries if e.dims is not None or e.attributes},
    )


def _descriptors(entry: Entry) -> dict[str, DLTensor]:
    """Describe each part as DLPack would once it is loaded on the CPU, less the address."""
    from dltensor.arrays.sparse import dense_array
    from dltensor.model.dlpack import describe

    if entry.dtype.kind == "block":
        entry = entry.with_data(dense_array(entry))
    return {
        role: describe(None, 0, CPU, part.dtype, part.shape, c_strides(part.shape))
        for role, part in entry.parts.items()
    }
