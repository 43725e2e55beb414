"""Plans a conversion from the headers: edits, then what the target can hold, then its files.

Nothing is written. Whatever the headers show would be lost is refused, or listed as a change.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from dltensor.arrays.entry import Attribute, Opaque, find_ties
from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.formats.registry import FORMATS, Format
from dltensor.model.errors import UnsupportedError, UsageError, located
from dltensor.model.info import Change
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate
from dltensor.ops.convert.destination import Destination
from dltensor.ops.convert.fit import fit
from dltensor.ops.convert.layout import OutputLayout, lay_out_files
from dltensor.transforms.adapters import Adapter, AdapterPath
from dltensor.transforms.combine import Combination, combined
from dltensor.transforms.decode import decoded
from dltensor.transforms.edits import Edits, PlanContext, TensorPlan
from dltensor.transforms.labels import stale_spacing
from dltensor.transforms.metadata import carry_metadata, drop_metadata, set_metadata
from dltensor.transforms.stages import plan_tensors

# What DataParallel and torch.compile put before every name.
_MODULE_WRAPPERS = ("module.", "_orig_mod.")
_STATE_WRAPPERS = ("state_dict.", "model_state_dict.", "model.")


class Request(NamedTuple):
    """What a conversion is asked to do, as plain data. A Dask worker plans from this alone."""

    output: Destination
    inputs: tuple[str, ...] = ()
    reading: ReadOptions = ReadOptions()
    edits: Edits = Edits()
    metadata: Mapping[str, Attribute] = {}
    dropped_metadata: tuple[str, ...] = ()
    combination: Combination = Combination()
    adapters: tuple[AdapterPath, ...] = ()
    other_parts: tuple[str, ...] = ()  # of the pipeline that the inputs are one part of

    def with_paths(self, changed: Callable[[str], str]) -> Request:
        """Return the request with another spelling of the path of each file that it reads."""
        adapters = tuple(each._replace(path=changed(each.path)) for each in self.adapters)
        return self._replace(inputs=tuple(map(changed, self.inputs)), adapters=adapters)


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


def open_adapters(request: Request, resources: ExitStack) -> list[Adapter]:
    adapters = []
    for path, scale in request.adapters:
        with located(path):
            adapters.append(Adapter(open_contents(path, ReadOptions(), resources), scale))
    return adapters


def _source(request: Request, inputs: list[Contents], adapters: Sequence[Adapter]) -> Contents:
    """Return the inputs decoded where they must be, combined, and with the adapters added."""
    how = request.combination
    changed = set if how.is_asked else request.edits.changed
    is_computed = bool(adapters) or how.weights is not None
    meant = [decoded(stored, request.reading, changed, is_computed) for stored in inputs]
    source = combined(meant, how, request.output.name.partition(".")[0])
    if adapters:
        from dltensor.transforms.lora import with_adapters

        return with_adapters(source, adapters, request.other_parts)
    return source


def make_plan(request: Request, inputs: list[Contents], adapters: Sequence[Adapter] = ()) -> Plan:
    edits, source = request.edits, _source(request, inputs, adapters)
    carried = _carried(source, edits, request.output)
    context = PlanContext(edits, request.output.format.dtypes, source, carried)
    row = request.output.format
    context.keeps_vectors = row.keeps_vectors and all(each.format == row.name for each in inputs)
    tensors = plan_tensors(context)
    if not context.opaque:
        _check_count(tensors, source, request.output)
    to = _with_format_settled(request, source, tensors[0]) if tensors else request.output
    tensors = fit(tensors, to.format, context)
    entries = {plan.result.name: plan.result for plan in tensors}
    output = Contents(to.format_name, entries=entries, nameless=source.nameless)
    output.opaque, output.unlimited = context.opaque, context.unlimited or source.unlimited
    context.changes += _untied(tensors, to.format)
    context.changes += carry_metadata(output, tensors, context)
    drop_metadata(output, request.dropped_metadata)
    inherited = output.groups[""].keys() - request.metadata.keys()
    context.changes += stale_spacing(source, inherited, context.cuts)
    context.changes += set_metadata(output, request.metadata, to.format)
    context.changes += source.caveats(lambda names: _wanted(names, tensors, edits) - carried.keys())
    if entries and not to.format.one_tensor:
        context.changes += _wrapper_hints(source, list(entries))
    layout = lay_out_files(output, to)
    context.changes += layout.changes
    return Plan(to, inputs, source, tensors, context, layout)


def _wanted(names: set[str], tensors: list[TensorPlan], edits: Edits) -> set[str]:
    return edits.selected(names) | {plan.source.name for plan in tensors}


def _carried(source: Contents, edits: Edits, to: Destination) -> dict[str, Opaque]:
    """Return the strings and records that the output can hold beside the selected tensors."""
    able = to.format.carries if to.form in ("file", "store") else ()
    found = {name: o for name, o in source.opaque.items() if o.items and o.items.what in able}
    if found and to.format.one_tensor:
        wanted = edits.selected([*source.entries, *found])
        return found if len(wanted) == 1 and wanted <= found.keys() else {}
    return found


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


def _untied(tensors: list[TensorPlan], target: Format) -> Iterator[Change]:
    ties = find_ties(plan.source for plan in tensors)
    kept = find_ties(plan.result for plan in tensors) if ties and target.keeps_ties else {}
    for plan in tensors if ties else ():
        if plan.source.name in ties and plan.result.name not in kept:
            message = f'written as a copy, no longer tied to "{ties[plan.source.name]}"'
            yield Change("untied", message, plan.result.name)
