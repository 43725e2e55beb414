"""The stage that changes dtypes: `--dtype`, `--cast`, and ggml's quantization either way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import quantize
from dltensor.arrays.sparse import canonical, dense_array
from dltensor.arrays.views import Cast, Reshaped
from dltensor.kernels import sparse
from dltensor.kernels.cast import Caster
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.errors import UnsupportedError, UsageError, located
from dltensor.model.info import shape_text
from dltensor.model.units import abbreviate
from dltensor.transforms.cast_labels import coordinates_in, ready_for_cast
from dltensor.transforms.edits import PlanContext, TensorPlan
from dltensor.transforms.select import aliases_of, matching

# The kinds of tensor that `--dtype` casts, by the kind that it names.
_FLOATS, _INTEGERS = ("float", "block"), ("int", "uint")
_REACH = {"float": _FLOATS, "block": _FLOATS, "int": _INTEGERS, "uint": _INTEGERS}


def cast(tensors: list[TensorPlan], context: PlanContext) -> list[TensorPlan]:
    """Give each tensor its dtype. A quantized one stays so only if the target can hold it."""
    edits = context.edits
    for dtype in filter(None, (edits.dtype, *edits.casts.values())):
        if dtype.kind == "block" and dtype not in context.dtypes:
            raise UnsupportedError(f"only a gguf file can hold {dtype}")
    entries = {plan.source.name: plan.result for plan in tensors}
    dtypes = _dtypes_asked(entries, context)
    caster = functools.cache(functools.partial(Caster, overflow=edits.overflow, measure=True))
    return [
        plan.with_result(_cast_entry(plan.result, dtypes.get(plan.source.name), caster, context))
        for plan in tensors
    ]


def dequantized(entry: Entry, context: PlanContext) -> Entry:
    """Return a quantized entry as float32, and any other as it is."""
    if entry.dtype.kind != "block":
        return entry
    values = dense_array(entry)
    values.check_readable(entry.name)
    context.note("dequantized", f"dequantized from {entry.dtype} to float32", entry.name)
    return entry.with_data(values)


def _divides(entry: Entry, dtype: DType) -> bool:
    return bool(entry.shape) and entry.shape[-1] % dtype.block_size == 0


def _dtypes_asked(entries: dict[str, Entry], context: PlanContext) -> dict[str, DType]:
    """Return the dtype asked for each tensor, by its name in the input. A later `--cast` wins."""
    edits, names = context.edits, aliases_of(entries, context.source.encodings)
    asked = {names[n]: dtype for glob, dtype in edits.casts.items() for n in matching(glob, names)}
    dtype, rest = edits.dtype, {n: e for n, e in entries.items() if n not in asked}
    if context.keeps_vectors:
        rest = {name: entry for name, entry in rest.items() if len(entry.shape) != 1}
    if dtype is None or not rest:
        return asked
    if len(entries) == 1:
        return dict.fromkeys(rest, dtype)
    coordinates = coordinates_in(context.source)
    rest = {name: entry for name, entry in rest.items() if name not in coordinates}
    floats = [name for name, entry in rest.items() if entry.dtype.kind in _FLOATS]
    hint = f"choose tensors with --cast 'GLOB={dtype}'"
    if floats and dtype.kind in (*_INTEGERS, "bool"):
        raise UsageError(
            f"--dtype {dtype} would truncate floats such as {abbreviate(floats)}; {hint}"
        )
    reach = _REACH.get(dtype.kind, (dtype.kind,))
    reached = [name for name, entry in rest.items() if entry.dtype.kind in reach]
    if not reached:
        if any(encoded.name in rest for encoded in context.source.encodings):
            hint = f"add --decode for the values meant, or {hint}"
        raise UsageError(f"--dtype {dtype} finds no {reach[0]} tensor to cast; {hint}")
    if dtype.kind == "block":
        reached = [n for n in reached if len(rest[n].shape) > 1 and _divides(rest[n], dtype)]
        if not reached:
            raise UsageError(
                f"--dtype {dtype} finds no float matrix whose rows divide into blocks of "
                f"{dtype.block_size}"
            )
    return dict.fromkeys(reached, dtype) | asked


def _cast_entry(
    entry: Entry,
    dtype: DType | None,
    caster: Callable[[DType, DType], Caster],
    context: PlanContext,
) -> Entry:
    if (dtype := dtype or entry.final_dtype) is None and (for_all := context.edits.dtype):
        why = "--cast would cast it"
        if context.keeps_vectors and len(entry.shape) == 1:
            why = "loaders need vectors as they are, though --cast would cast it"
        elif entry.dtype.kind in _FLOATS and for_all.kind == "block":
            why = f"not a matrix whose rows divide into {for_all.block_size}s"
        context.note("not_cast", f"left as {entry.dtype}; {why}", entry.name)
    if (dtype or entry.dtype) != entry.dtype or entry.dtype not in context.dtypes:
        entry = dequantized(entry, context)
    if dtype is None or dtype == entry.dtype:
        return replace(entry, final_dtype=None) if entry.final_dtype else entry
    if dtype != entry.final_dtype:
        context.note("cast", f"cast from {entry.final_dtype or entry.dtype} to {dtype}", entry.name)
    with located(name=entry.name):
        if dtype.kind != "block" and (entry.attributes or entry.markers):
            heeds = bool(context.source.encodings)  # none are found under --stored
            entry, attributes = ready_for_cast(entry, caster(entry.dtype, dtype), heeds)
            entry = replace(entry, attributes=attributes)
        if dtype.kind != "block":
            return _counted(entry, caster(entry.dtype, dtype), context)
        if not _divides(entry, dtype):
            raise UnsupportedError(
                f"{dtype} needs a last axis that divides into blocks of {dtype.block_size}, "
                f"and the shape is {shape_text(entry.shape)}"
            )
        entry = entry.with_data(dense_array(entry))
        if entry.dtype != FLOAT32:
            entry = _counted(entry, caster(entry.dtype, FLOAT32), context)
        return entry.with_data(quantize(entry.data, dtype))


def _counted(entry: Entry, caster: Caster, context: PlanContext) -> Entry:
    """Return the entry cast, with its losses counted in `context`."""
    sparse.check_layout(entry.stype, entry.shape, caster.target)
    entry = canonical(entry)  # repeats must add up before they are rounded
    # A cast commutes with a reshape, which the mover can do cheaply only if it is outermost.
    values = entry.data.flattened()
    context.casts.append((entry.name, cast := Cast(values, caster)))
    data = cast if values is entry.data else Reshaped(cast, entry.data.shape)
    return entry.with_parts(entry.stype, entry.shape, entry.parts | {"data": data})
