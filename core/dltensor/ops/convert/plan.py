"""Deals a plan's tensors out to the files of its destination, and lays each file out.

Fits edited tensors to a target format, refusing whatever would be lost. Writes nothing.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dltensor.arrays.entry import Entry, find_ties
from dltensor.files.atomic import FileSet
from dltensor.formats import shards
from dltensor.formats.base import BaseWriter, Contents, StoreWriter, Writer, is_unicode
from dltensor.formats.registry import FORMATS, Format
from dltensor.model import limits
from dltensor.model.dtype import DType
from dltensor.model.errors import LimitError, UnsupportedError, UsageError
from dltensor.model.info import Change, Metadata, shape_text
from dltensor.model.storage import COO, CSC, CSR, DENSE, StorageType
from dltensor.model.units import abbreviate, size_text
from dltensor.ops.convert.destination import Destination
from dltensor.transforms.edits import Edited, Edits, TensorPlan
from dltensor.transforms.metadata import carry_metadata, set_metadata
from dltensor.transforms.storage import with_storage_type


@dataclass(frozen=True)
class OutputLayout:
    """Either `files`, by name, or a `store`. Several files come with an index, as a `set`."""

    files: dict[str, Writer] = field(default_factory=dict)
    store: StoreWriter | None = None
    set: FileSet | None = None

    @property
    def writers(self) -> list[BaseWriter]:
        return [self.store] if self.store else list(self.files.values())

    @property
    def nbytes(self) -> int:
        return sum(writer.nbytes for writer in self.writers)

    @property
    def changes(self) -> list[Change]:
        """Each once, though every shard may report it."""
        return list(dict.fromkeys(change for writer in self.writers for change in writer.changes))


def lay_out_files(contents: Contents, to: Destination) -> OutputLayout:
    if to.form == "store":
        store = to.format.writer(contents, to.options)
        assert isinstance(store, StoreWriter)
        return OutputLayout(store=store)
    if to.form == "file":
        return OutputLayout({to.name: _writer(contents, to)})
    listed = (_shard_index if to.form == "shards" else _folder_index)(contents, to)
    groups: dict[str, dict[str, Entry]] = {}
    for name, home in listed.homes.items():
        groups.setdefault(home, {})[name] = contents.entries[name]
    files = {
        home: _writer(replace(contents, entries=entries), to) for home, entries in groups.items()
    }
    return OutputLayout(files, set=FileSet(list(files), to.name + shards.SUFFIX, listed.to_bytes))


def _writer(contents: Contents, to: Destination) -> Writer:
    writer = to.format.writer(contents, to.options)
    assert isinstance(writer, Writer)
    return writer


def _shard_index(contents: Contents, to: Destination) -> shards.Index:
    entries = contents.entries
    ties = find_ties(entries.values()) if to.format.keeps_ties else {}
    own = [entry for entry in entries.values() if entry.name not in ties]
    numbers = dict(_shard_numbers(own, to.shard_nbytes))
    stem, suffix = os.path.splitext(to.name)
    count = max(numbers.values())
    names = [shards.shard_name(stem, number, count, suffix) for number in range(count + 1)]
    homes = {name: names[numbers[ties.get(name, name)]] for name in entries}
    return shards.Index(homes, {"total_size": sum(entry.nbytes for entry in own)})


def _shard_numbers(entries: list[Entry], most: int) -> Iterator[tuple[str, int]]:
    """In order, as many as fit; a tensor that is larger than a shard gets one to itself."""
    number, held = 1, 0
    for entry in entries:
        if held and entry.nbytes and held + entry.nbytes > most:
            number, held = number + 1, 0
        held += entry.nbytes
        yield entry.name, number


def _folder_index(contents: Contents, to: Destination) -> shards.Index:
    suffix = to.options.file_name[to.options.file_name.index(".") :]
    if to.format.is_text and to.options.compression:
        suffix = suffix.removesuffix(".gz") + ".gz"
    homes = shards.file_names(contents.entries, suffix)
    raw = {homes[name]: raw_spec(entry) for name, entry in contents.entries.items()}
    return shards.Index(homes, {}, to.format_name, raw if to.format_name == "raw" else None)


def raw_spec(entry: Entry) -> str:
    """What `--raw` needs to read an entry's bare bytes."""
    return f"{entry.dtype}:{shape_text(entry.shape)}"


# What DataParallel and torch.compile put before every name.
_MODULE_WRAPPERS = ("module.", "_orig_mod.")
_STATE_WRAPPERS = ("state_dict.", "model_state_dict.", "model.")
# For a dtype that the target lacks, wider ones to suggest.
_ROOMIER = {
    "float": ("float32",),
    "int": ("int8",),
    "uint": ("uint8", "int16", "int32", "int64"),
    "complex": ("complex64",),
}


@dataclass(frozen=True)
class Plan:
    """Everything decided. `--dry-run` prints this, and a real run writes out `output`."""

    to: Destination
    steps: list[TensorPlan]
    changes: list[Change]
    edited: Edited
    output: OutputLayout

    @functools.cached_property
    def nbytes(self) -> int:
        """How much is to be moved."""
        return sum(step.result.nbytes for step in self.steps)


def make_plan(source: Contents, to: Destination, edits: Edits, meta: Metadata) -> Plan:
    edited = Edited(source.entries, edits, to.format.dtypes)
    changes = edited.changes
    _check_count(edited.steps, source, to)
    if _is_for_scipy(source, edited.steps, to, edits):
        to = to._replace(format_name="scipy")
    target = to.format
    stypes = target.stypes
    if not target.scalars_beside_sparse and any(not step.result.shape for step in edited.steps):
        stypes = (DENSE,)
    if edits.stype and edits.stype not in stypes:
        raise UnsupportedError(f"{_lack_of(edits.stype, target)}; change or drop --stype")

    output = Contents(target.name, nameless=source.nameless)
    steps = edited.steps
    for at, (before, entry) in enumerate(steps):
        _check_fits(entry, before.name, target)
        able = stypes if entry.dtype in (target.sparse_dtypes or target.dtypes) else (DENSE,)
        if entry.stype not in able:
            entry = _in_a_layout_of(target, able, entry, changes)
            steps[at] = TensorPlan(before, entry)
        output.add(entry)
    _note_untied(steps, target, changes)
    changes += carry_metadata(source, output, steps, edits.geometry)
    changes += set_metadata(output, meta, target)
    changes += source.caveats(edits.wants)
    if not target.one_tensor:
        changes += _wrapper_hints(source, steps)
    layout = lay_out_files(output, to)
    return Plan(to, steps, changes + layout.changes, edited, layout)


def _is_for_scipy(source: Contents, steps: list[TensorPlan], to: Destination, edits: Edits) -> bool:
    """A lone, nameless sparse matrix bound for `.npz` is wanted in SciPy's layout."""
    (before, after), scipy = steps[0], FORMATS["scipy"]
    is_lone = source.nameless and len(source.entries) == 1 and not edits.renames
    fits = before.stype != DENSE and after.stype in scipy.stypes and after.dtype in scipy.dtypes
    return to.format_name == "npz" and to.by_suffix and is_lone and fits


def _wrapper_hints(source: Contents, steps: list[TensorPlan]) -> Iterator[Change]:
    """transformers loads a model whose names all have a stray prefix, with untrained weights."""
    names, prefix = [step.result.name for step in steps], ""
    while wrapper := next(
        (
            wrapper
            for wrapper in (*source.wrappers, *(prefix + name for name in _MODULE_WRAPPERS))
            if len(wrapper) > len(prefix) and all(name.startswith(wrapper) for name in names)
        ),
        None,
    ):
        prefix = wrapper
    # In a training checkpoint, the optimizer's tensors lie beside the model's.
    held = (w for w in _STATE_WRAPPERS if w in source.wrappers and not prefix)
    partial = next((w for w in held if any(name.startswith(w) for name in names)), "")
    rule = shlex.quote("s/^{}//".format(re.escape(prefix or partial).replace("/", r"\/")))
    if prefix:
        message = f'every name starts with "{prefix}"; to load it as a model, add --rename {rule}'
        yield Change("compatibility", message)
    elif partial:
        message = f"to load the model in it, take only that: -i '{partial}*' --rename {rule}"
        yield Change("compatibility", message)


def _check_count(steps: list[TensorPlan], source: Contents, to: Destination) -> None:
    target = to.format
    if not steps:
        reason = "-i and -x leave none" if source.entries else "the input has none"
        if source.others and not source.entries:
            reason += f", only {abbreviate([f'{name} ({kind})' for name, kind in source.others])}"
        raise UsageError(f"no tensors to write: {reason}")
    if target.one_tensor and to.form == "file" and len(steps) > 1:
        names = abbreviate([step.source.name for step in steps])
        raise UnsupportedError(
            f"{target.name} holds one tensor, and there are {len(steps):,} ({names}); "
            f"pick one with -i NAME, or write a folder of them with OUT/ and --to {target.name}"
        )


def _check_fits(entry: Entry, old_name: str, target: Format) -> None:
    if entry.dtype not in target.dtypes:
        advice = _cast_advice(entry.dtype, old_name, target)
        raise UnsupportedError(
            f"{target.name} cannot hold {entry.dtype}; {advice}, or leave it out with -x",
            name=entry.name,
        )
    if len(entry.shape) > target.max_rank:
        raise UnsupportedError(
            f"{target.name} holds rank {target.max_rank} at most, not {len(entry.shape)}; "
            "use --reshape, or leave it out with -x",
            name=entry.name,
        )
    if not target.one_tensor and not is_unicode(entry.name):
        raise UnsupportedError("its name is not valid UTF-8; use --rename", name=entry.name)


def _cast_advice(dtype: DType, name: str, target: Format) -> str:
    for roomier in map(DType.parse, _ROOMIER.get(dtype.kind, ())):
        if roomier in target.dtypes and roomier.bits > dtype.bits:
            return f"cast it with --cast {shlex.quote(f'{name}={roomier}')}"
    rows = (row for row in FORMATS.values() if target.one_tensor or not row.one_tensor)
    able = ", ".join(row.name for row in rows if dtype in row.dtypes)
    return f"write one of {able}, cast it with --cast"


def _lack_of(stype: StorageType, target: Format) -> str:
    beside = " beside 0-d tensors" if stype in target.stypes else ""
    return f"{target.name} cannot hold {stype}{beside}"


def _in_a_layout_of(
    target: Format, stypes: tuple[StorageType, ...], entry: Entry, changes: list[Change]
) -> Entry:
    fitting = (CSR, CSC, COO) if len(entry.shape) == 2 else (COO,)
    stype = next((stype for stype in fitting if stype in stypes), DENSE)
    lack, advice = _lack_of(entry.stype, target), "pass --stype dense to write it anyway"
    if entry.dtype not in (target.sparse_dtypes or target.dtypes):
        lack = f"{target.name} cannot hold sparse {entry.dtype}"
        advice = f"keep it sparse with --cast '*=float64', or {advice}"
    if DENSE not in stypes and not entry.shape:
        raise UnsupportedError(
            f"{target.name} cannot hold rank 0; use --reshape 1", name=entry.name
        )
    if stype == DENSE and entry.dense_nbytes > limits.DENSIFY_UNASKED_BYTES:
        raise LimitError(
            f"{lack}, and the dense form takes {size_text(entry.dense_nbytes)}, over the limit of "
            f"{size_text(limits.DENSIFY_UNASKED_BYTES)}; {advice}",
            name=entry.name,
        )
    changes.append(Change("stype", f"changed to {stype}: {lack}", entry.name))
    return with_storage_type(entry, stype)


def _note_untied(steps: list[TensorPlan], target: Format, changes: list[Change]) -> None:
    ties = find_ties(step.source for step in steps)
    kept = find_ties(step.result for step in steps) if ties and target.keeps_ties else {}
    for before, after in steps if ties else ():
        if before.name in ties and after.name not in kept:
            message = f'written as a copy, no longer tied to "{ties[before.name]}"'
            changes.append(Change("untied", message, after.name))
