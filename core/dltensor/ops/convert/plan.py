"""Plans a conversion from the headers: edits, then what the target can hold, then its files.

Nothing is written. Whatever the headers show would be lost is refused, or listed as a change.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dltensor.arrays.entry import Entry, find_ties
from dltensor.files.atomic import FileSet
from dltensor.formats import shards
from dltensor.formats.base import BaseWriter, Contents, ReadOptions, StoreWriter, Writer, is_unicode
from dltensor.formats.registry import FORMATS, Format
from dltensor.model import limits
from dltensor.model.dtype import DType
from dltensor.model.errors import LimitError, UnsupportedError, UsageError
from dltensor.model.info import Change, Metadata, shape_text
from dltensor.model.storage import COO, CSC, CSR, DENSE, StorageType
from dltensor.model.units import abbreviate, size_text
from dltensor.ops.convert.destination import Destination
from dltensor.transforms.combine import merge
from dltensor.transforms.edits import Edits, PlanContext, TensorPlan
from dltensor.transforms.metadata import carry_metadata, set_metadata
from dltensor.transforms.stages import plan_tensors
from dltensor.transforms.storage import minus_zeros_stored, with_storage_type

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
        """The writers' changes, each once, though every shard may report it."""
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
    """Fill shards in order. A tensor that is larger than a shard gets one to itself."""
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
    return shards.Index(homes, {}, to.format_name, raw if to.format.is_headerless else None)


def raw_spec(entry: Entry) -> str:
    """Return what `--raw` needs to read an entry's bare bytes."""
    return f"{entry.dtype}:{shape_text(entry.shape)}"


class Request(NamedTuple):
    """What a conversion is asked to do, as plain data. A Dask worker plans from this alone."""

    output: Destination
    inputs: tuple[str, ...] = ()
    reading: ReadOptions = ReadOptions()
    edits: Edits = Edits()
    metadata: Metadata | None = None


@dataclass(frozen=True)
class Plan:
    """Everything decided. `--dry-run` prints this, and a real run writes out `layout`.

    `output` is the request's, with its format settled. `source` is the `inputs`, merged.
    """

    output: Destination
    inputs: list[Contents]
    source: Contents
    tensors: list[TensorPlan]
    context: PlanContext
    layout: OutputLayout

    @functools.cached_property
    def nbytes(self) -> int:
        """How much is to be moved."""
        return sum(plan.result.nbytes for plan in self.tensors)


def make_plan(request: Request, inputs: list[Contents]) -> Plan:
    source, edits = merge(inputs), request.edits
    context = PlanContext(edits, request.output.format.dtypes)
    tensors = plan_tensors(source.entries.values(), context)
    _check_count(tensors, source, request.output)
    to = _with_format_settled(request, source, tensors[0])
    tensors = _fit(tensors, to.format, context)
    entries = {plan.result.name: plan.result for plan in tensors}
    output = Contents(to.format_name, entries=entries, nameless=source.nameless)
    context.changes += _untied(tensors, to.format)
    context.changes += carry_metadata(source, output, tensors, edits.geometry)
    context.changes += set_metadata(output, request.metadata or {}, to.format)
    context.changes += source.caveats(edits.selected)
    if not to.format.one_tensor:
        context.changes += _wrapper_hints(source, list(entries))
    layout = lay_out_files(output, to)
    context.changes += layout.changes
    return Plan(to, inputs, source, tensors, context, layout)


def _fit(tensors: list[TensorPlan], target: Format, context: PlanContext) -> list[TensorPlan]:
    """Refuse what the target cannot hold, and change the storage types that it lacks."""
    stypes, asked = target.stypes, context.edits.stype
    if not target.scalars_beside_sparse and any(not plan.result.shape for plan in tensors):
        stypes = (DENSE,)
    if asked and asked not in stypes:
        raise UnsupportedError(f"{_lack_of(asked, target)}; change or drop --stype")
    fitted = []
    for plan in tensors:
        _check_fits(entry := plan.result, plan.source.name, target)
        able = stypes if entry.dtype in (target.sparse_dtypes or target.dtypes) else (DENSE,)
        if entry.stype not in able:
            entry = _in_a_layout_of(target, able, plan, context.changes)
        fitted.append(plan.with_result(entry))
    return fitted


def _with_format_settled(request: Request, source: Contents, first: TensorPlan) -> Destination:
    """Switch formats where the suffix means another for a lone, nameless sparse matrix."""
    to, result = request.output, first.result
    other = FORMATS.get(to.format.lone_sparse_format) if to.by_suffix else None
    is_lone = source.nameless and len(source.entries) == 1 and not request.edits.renames
    fits = other and result.stype in other.stypes and result.dtype in other.dtypes
    is_wanted = is_lone and fits and first.source.stype != DENSE
    return to._replace(format_name=to.format.lone_sparse_format) if is_wanted else to


def _wrapper_hints(source: Contents, names: list[str]) -> Iterator[Change]:
    """Warn of a prefix on every name, with which transformers would load untrained weights."""
    prefix = ""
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


def _check_count(tensors: list[TensorPlan], source: Contents, to: Destination) -> None:
    target = to.format
    if not tensors:
        reason = "-i and -x leave none" if source.entries else "the input has none"
        if source.others and not source.entries:
            reason += f", only {abbreviate([f'{name} ({kind})' for name, kind in source.others])}"
        raise UsageError(f"no tensors to write: {reason}")
    if target.one_tensor and to.form == "file" and len(tensors) > 1:
        names = abbreviate([plan.source.name for plan in tensors])
        raise UnsupportedError(
            f"{target.name} holds one tensor, and there are {len(tensors):,} ({names}); "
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
            "convert it alone with -i NAME --reshape SHAPE, or leave it out with -x",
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
    target: Format, stypes: tuple[StorageType, ...], plan: TensorPlan, changes: list[Change]
) -> Entry:
    entry, old_name = plan.result, plan.source.name
    fitting = (CSR, CSC, COO) if len(entry.shape) == 2 else (COO,)
    stype = next((stype for stype in fitting if stype in stypes), DENSE)
    lack, advice = _lack_of(entry.stype, target), "pass --stype dense to write it anyway"
    if entry.dtype not in (target.sparse_dtypes or target.dtypes):
        lack = f"{target.name} cannot hold sparse {entry.dtype}"
        wide = "complex128" if entry.dtype.kind == "complex" else "float64"
        advice = f"keep it sparse with --cast {shlex.quote(f'{old_name}={wide}')}"
    if DENSE not in stypes and not entry.shape:
        raise UnsupportedError(
            f"{target.name} cannot hold rank 0; use --reshape -1", name=entry.name
        )
    if stype == DENSE and entry.dense_nbytes > limits.DENSIFY_UNASKED_BYTES:
        raise LimitError(
            f"{lack}, and the dense form takes {size_text(entry.dense_nbytes)}, over the limit of "
            f"{size_text(limits.DENSIFY_UNASKED_BYTES)}; {advice}",
            name=entry.name,
        )
    changes.append(Change("stype", f"changed to {stype}: {lack}", entry.name))
    entry = with_storage_type(entry, stype)
    changes += minus_zeros_stored(entry)
    return entry


def _untied(tensors: list[TensorPlan], target: Format) -> Iterator[Change]:
    ties = find_ties(plan.source for plan in tensors)
    kept = find_ties(plan.result for plan in tensors) if ties and target.keeps_ties else {}
    for plan in tensors if ties else ():
        if plan.source.name in ties and plan.result.name not in kept:
            message = f'written as a copy, no longer tied to "{ties[plan.source.name]}"'
            yield Change("untied", message, plan.result.name)
