"""Refuses what the target format cannot hold, or changes it into what the format can."""

from __future__ import annotations

import shlex

from dltensor.arrays.entry import Entry
from dltensor.formats.base import is_unicode
from dltensor.formats.registry import FORMATS, Format
from dltensor.model import limits
from dltensor.model.dtype import DType
from dltensor.model.errors import LimitError, UnsupportedError
from dltensor.model.info import Change
from dltensor.model.storage import COO, CSC, CSR, DENSE, StorageType
from dltensor.model.units import size_text
from dltensor.transforms.edits import PlanContext, TensorPlan
from dltensor.transforms.storage import minus_zeros_stored, with_storage_type

# For a dtype that the target lacks, wider ones to suggest.
_ROOMIER = {
    "float": ("float32",),
    "int": ("int8",),
    "uint": ("uint8", "int16", "int32", "int64"),
    "complex": ("complex64",),
}


def fit(tensors: list[TensorPlan], target: Format, context: PlanContext) -> list[TensorPlan]:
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
