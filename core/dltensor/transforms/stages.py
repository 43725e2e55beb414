"""Plans the edits, one stage after another. `convert` and `load` run the same stages.

A stage takes the planned tensors and returns them edited. It wraps arrays without reading them,
except that a sparse result's size depends on its values, and that `--salvage` has to see which are
whole. It notes each change in the context.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.kernels import sparse
from dltensor.model.errors import UnsupportedError, UsageError
from dltensor.model.info import Change, Other
from dltensor.model.units import abbreviate
from dltensor.transforms.cast import cast, dequantized
from dltensor.transforms.decode import parted_weights
from dltensor.transforms.edits import PlanContext, TensorPlan
from dltensor.transforms.geometry import Step, apply_steps, apply_to_items, axis_sources
from dltensor.transforms.labels import Renames, parted_dimensions
from dltensor.transforms.salvage import damage_in
from dltensor.transforms.select import aliases_of, matching, renamed, select_entries
from dltensor.transforms.storage import drop_minus_zeros, minus_zeros_stored, with_storage_type

Stage: TypeAlias = Callable[[list[TensorPlan], PlanContext], list[TensorPlan]]


def select(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Keep what `-i` and `-x` leave, and refuse any of it that cannot be read."""
    names = [*(plan.result.name for plan in tensors), *context.opaque]
    edits, encodings = context.edits, context.source.encodings
    kept = set(select_entries({n: n for n in names}, edits.include, edits.exclude, encodings))
    context.changes += parted_weights(context.source, kept)
    chosen = [plan for plan in tensors if plan.result.name in kept]
    context.opaque = {name: found for name, found in context.opaque.items() if name in kept}
    if context.edits.salvage:
        chosen = _whole(chosen, context)
    for plan in chosen:
        plan.result.check_readable()
    return chosen


def _whole(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Leave out the damaged tensors. Raise if that is all of them."""
    damage = damage_in([plan.result for plan in tensors])
    if damage and len(damage) == len(tensors):
        name, first = next(iter(damage.items()))
        first.detail += "; no tensor is whole, so there is nothing to salvage"
        raise first.locate(name=name)
    for name, fault in damage.items():
        why = "cut off" if fault.kind == "truncated" else fault.detail
        context.changes.append(Other(name, why).dropped())
    return [plan for plan in tensors if plan.result.name not in damage]


def rename(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    if not context.edits.renames:
        return tensors
    old_names = [*(plan.result.name for plan in tensors), *context.opaque]
    names = dict(zip(old_names, renamed(old_names, context.edits.renames), strict=True))
    context.changes += (
        Change("renamed", f'renamed from "{k}"', v) for k, v in names.items() if k != v
    )
    labels = Renames(context.source, names)
    context.old_names = {names[name]: name for name in context.opaque}
    context.opaque = {names[name]: labels.applied(found) for name, found in context.opaque.items()}
    context.unlimited = {labels.dims.get(dim, dim) for dim in context.source.unlimited}
    return [t.with_result(labels.applied(t.result.renamed(names[t.result.name]))) for t in tensors]


def reshape(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Slice, transpose and reshape. Quantized blocks cannot be cut, so they become float32."""
    if not (geometry := context.edits.geometry).is_asked:
        return tensors
    source = context.source
    names = [
        *(t.source.name for t in tensors),
        *(context.old_names.get(n, n) for n in context.opaque),
    ]
    aliases = aliases_of(names, source.encodings)
    globs = {
        s.glob: {aliases[n] for n in matching(s.glob, aliases)} for s in geometry.steps if s.glob
    }
    originals = {name: source.entries.get(name) or source.opaque[name] for name in names}
    dims = sorted({dim for found in originals.values() for dim in found.dims or () if dim})
    for dim in geometry.by_dim.keys() - dims:
        known = f"there are {abbreviate(dims, 8)}" if dims else "no axis has a name, so use --slice"
        raise UsageError(f'--isel finds no dimension "{dim}"; {known}')

    def steps_for(name: str) -> list[Step]:
        return geometry.steps_for(originals[name].dims, {g for g in globs if name in globs[g]})

    results = []
    for plan in tensors:
        if steps := steps_for(plan.source.name):
            plan = plan.with_result(
                apply_steps(dequantized(plan.result, context), steps, context.changes)
            )
        context.cuts[plan.source.name] = axis_sources(plan.source.shape, steps)
        results.append(plan)
    for name, found in context.opaque.items():
        old = context.old_names.get(name, name)
        steps = steps_for(old) if found.shape else []
        try:
            context.opaque[name] = apply_to_items(found, steps)
        except UsageError as error:
            context.note("compatibility", f"left whole: {error.detail}", name)
            steps = []
        context.cuts[old] = axis_sources(found.shape or (), steps)
    context.changes += parted_dimensions(source, context.cuts)
    return results


def clear_minus_zeros(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Apply `--drop-minus-zeros`. It follows the cast, which can round a value to minus zero."""
    if not context.edits.drop_minus_zeros:
        return tensors
    return [plan.with_result(drop_minus_zeros(plan.result)) for plan in tensors]


def set_storage(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Apply `--stype` to each tensor whose rank and dtype allow it."""
    stype = context.edits.stype

    def stored(entry: Entry) -> Entry:
        if stype is None or stype == entry.stype:
            return entry
        try:
            sparse.check_layout(stype, entry.shape, entry.dtype)
        except UnsupportedError as error:
            context.note("stype", f"left as {entry.stype}: {error.detail}", entry.name)
            return entry
        context.note("stype", f"changed from {entry.stype} to {stype}", entry.name)
        entry = with_storage_type(entry, stype)
        context.changes += minus_zeros_stored(entry)
        return entry

    return [plan.with_result(stored(plan.result)) for plan in tensors]


STAGES: tuple[Stage, ...] = (select, rename, reshape, cast, clear_minus_zeros, set_storage)


def plan_tensors(context: PlanContext) -> list[TensorPlan]:
    tensors = [TensorPlan((entry,), entry) for entry in context.source.entries.values()]
    for stage in STAGES:
        tensors = stage(tensors, context)
    return tensors
