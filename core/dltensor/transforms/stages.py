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
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Change, Other
from dltensor.transforms.cast import cast, dequantized
from dltensor.transforms.decode import parted_weights
from dltensor.transforms.edits import PlanContext, TensorPlan
from dltensor.transforms.salvage import damage_in
from dltensor.transforms.select import renamed, select_entries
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
    old_names = [*(plan.result.name for plan in tensors), *context.opaque]
    names, results = renamed(old_names, context.edits.renames), []
    context.opaque = dict(zip(names[len(tensors) :], context.opaque.values(), strict=True))
    for plan, name in zip(tensors, names, strict=False):
        if name != plan.result.name:
            context.changes.append(Change("renamed", f'renamed from "{plan.result.name}"', name))
        results.append(plan.with_result(plan.result.renamed(name)))
    return results


def reshape(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Slice, transpose and reshape. Quantized blocks cannot be cut, so they become float32."""
    if not (geometry := context.edits.geometry).is_asked:
        return tensors
    return [
        plan.with_result(geometry.apply(dequantized(plan.result, context), context.changes))
        for plan in tensors
    ]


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
