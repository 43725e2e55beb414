"""Plans the edits, one stage after another. `convert` and `load` run the same stages.

A stage takes the planned tensors and returns them edited. It wraps arrays without reading them,
except that a sparse result's size depends on its values. It notes each change in the context.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.kernels import sparse
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Change
from dltensor.transforms.cast import cast, dequantized
from dltensor.transforms.edits import PlanContext, TensorPlan
from dltensor.transforms.select import renamed, select_entries
from dltensor.transforms.storage import with_storage_type

Stage: TypeAlias = Callable[[list[TensorPlan], PlanContext], list[TensorPlan]]


def select(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Keep what `-i` and `-x` leave, and refuse any of it that cannot be read."""
    by_name = {plan.result.name: plan for plan in tensors}
    chosen = select_entries(by_name, context.edits.include, context.edits.exclude)
    for plan in chosen:
        plan.result.check_readable()
    return chosen


def rename(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    names = renamed([plan.result.name for plan in tensors], context.edits.renames)
    results = []
    for plan, name in zip(tensors, names, strict=True):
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
        return with_storage_type(entry, stype)

    return [plan.with_result(stored(plan.result)) for plan in tensors]


STAGES: tuple[Stage, ...] = (select, rename, reshape, cast, set_storage)


def plan_tensors(entries: Iterable[Entry], context: PlanContext) -> list[TensorPlan]:
    tensors = [TensorPlan((entry,), entry) for entry in entries]
    for stage in STAGES:
        tensors = stage(tensors, context)
    return tensors
