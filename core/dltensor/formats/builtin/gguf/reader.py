"""Turns the headers of a file, or of all the parts of a split one, into entries.

A big-endian header does not settle the order of all the data. `gguf-convert-endian` and big-endian
machines swap the float16 scales in each block. The gguf package's writer, asked for a big-endian
file, swaps nothing that it is handed as bytes: quantized blocks, and often bfloat16. The values
tell the two apart, because the byte that holds the exponent changes little within a tensor, while
the other is noise.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator

from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Attribute, Entry
from dltensor.arrays.stored import StoredArray, Unreadable
from dltensor.encodings.base import COMFY_SHAPE, SEE_DECODE
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.gguf import header
from dltensor.formats.builtin.gguf.header import DTYPE_OF, Header, Record, padded
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box
from dltensor.model.dtype import BFLOAT16, DType
from dltensor.model.errors import DamagedError, NotFoundError, UnsupportedError, located
from dltensor.model.info import shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.units import abbreviate, pluralize

# Where the float16 scales of a block start, for the types that have no other field over a byte.
_SCALES = {
    **dict.fromkeys(("q1_0", "q2_0", "q4_0", "q8_0", "iq4_nl"), (0,)),
    **dict.fromkeys(("q4_1", "q4_k", "q5_k"), (0, 2)),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q6_k": (208,),
    "tq1_0": (52,),
    "tq2_0": (64,),
}
_ONLY_BYTES = ("mxfp4", "nvfp4")
# These have wider fields too, which no tool is known to swap. Their scale still shows the order.
_FIRST_SCALE = {
    **{name: offsets[0] for name, offsets in _SCALES.items()},
    **dict.fromkeys(("q5_0", "q5_1", "iq4_xs", "iq1_s", "iq2_xxs", "iq2_xs", "iq2_s"), 0),
    **dict.fromkeys(("iq3_xxs", "iq3_s", "bfloat16"), 0),
}
_SAMPLED_TENSORS, _SAMPLED_ITEMS = 8, 128
# Random seven-bit numbers lie 32 from their median on average; exponents lie within about 6.
_NOISE, _ENOUGH = 16, 64

# Forks of ggml gave these numbers to layouts of their own before ggml used them.
_CONTESTED_IDS = (40, 41, 42)
# The best known, type 42 as PrismML's models have it: the values and the bytes in a block.
_FORK_BLOCKS = {42: (128, 34)}

_PART_NAME = r"(?is)(.*-)\d{5}(-of-\d{5}(?:\.\w+)?)"


def read(file: Input) -> Contents:
    contents, expected = file.contents, -1
    attributes = contents.groups[""]
    for part in _parts(file):
        with located(part.source.name):
            alignment = _alignment(
                part, attributes.get(header.ALIGNMENT_KEY, Attribute(None)).value
            )
            for entry in _entries(part, alignment):
                if entry.name in contents.entries:
                    raise DamagedError("damaged: two tensors have this name", name=entry.name)
                contents.add(entry)
            if _integer(part, "split.count", 0) > 1:
                expected = _integer(part, "split.tensors.count", expected)
        for key, attribute in part.attributes.items():
            if key not in header.SPLIT_KEYS:
                attributes.setdefault(key, attribute)
    if expected not in (-1, len(contents.entries)):
        raise DamagedError(
            f"damaged: the parts hold {len(contents.entries):,} tensors, and should hold "
            f"{expected:,}; they may come from different splits"
        )
    contents.warnings += _comfy_warnings(contents)
    return contents


def _comfy_warnings(contents: Contents) -> Iterator[str]:
    """Yield a warning if ComfyUI's converter has stored tensors in shapes that are not theirs."""
    reshaped = [
        entry
        for name, entry in contents.entries.items()
        if (true := contents.groups[""].get(COMFY_SHAPE + name)) and true.value != list(entry.shape)
    ]
    if reshaped:
        yield (
            f"ComfyUI's converter reshaped {pluralize(len(reshaped), 'tensor')}, read here as "
            f"stored: {abbreviate([entry.name for entry in reshaped])}; {SEE_DECODE}"
        )


def _integer(part: Header, key: str, default: int) -> int:
    value = part.attributes.get(key, Attribute(default)).value
    if type(value) is not int:
        raise DamagedError(f"damaged: {key} is {str(value)[:40]!r}, not an integer")
    return value


def _split_position(part: Header) -> tuple[int, int]:
    """Return the part's number, from 1, and the count. llama.cpp's merged files count 0 parts."""
    count = _integer(part, "split.count", 0)
    return (_integer(part, "split.no", 0) + 1, count) if count > 1 else (1, 1)


def _parts(file: Input) -> Iterator[Header]:
    given = Header(file.source)
    own, count = _split_position(given)
    if not 1 <= own <= count <= 99_999:
        raise DamagedError(f"damaged: it claims to be part {own:,} of {count:,}")
    for number in range(1, count + 1):
        yield given if number == own else _other_part(file, own, number, count)


def _other_part(file: Input, own: int, number: int, count: int) -> Header:
    match = re.fullmatch(_PART_NAME, file.name)
    if not match:
        raise NotFoundError(
            f"this is part {own} of {count}, and its name does not lead to the others; "
            f"name it like MODEL-{own:05}-of-{count:05}.gguf"
        )
    name = f"{match[1]}{number:05}{match[2]}"
    try:
        source = file.neighbour(name).source
    except NotFoundError:
        raise NotFoundError(f"part {number} of {count} is missing: {name}") from None
    with located(source.name):
        part = Header(source)
        if (found := _split_position(part)) != (number, count):
            raise DamagedError(
                f"damaged: it should be part {number} of {count}, "
                f"and claims to be part {found[0]:,} of {found[1]:,}"
            )
    return part


def _alignment(part: Header, of_first: int | None) -> int:
    """Return a part's alignment. `of_first` is that of the first part, which alone has the key.

    llama.cpp aligns the others as usual, and the gguf package like the first. Both pad the last
    tensor, so the size of the file tells which it was.
    """
    alignment = _integer(part, header.ALIGNMENT_KEY, header.USUAL_ALIGNMENT)
    if alignment < 1:
        raise DamagedError(f"damaged: {header.ALIGNMENT_KEY} is {alignment}")
    if header.ALIGNMENT_KEY in part.attributes or of_first is None:
        return alignment
    end = max(map(_end, part.records), default=0)
    size = padded(part.nbytes, of_first) + padded(end, of_first)
    is_aligned = not any(record.offset % of_first for record in part.records)
    return of_first if is_aligned and size == part.source.size else alignment


def _end(record: Record) -> int:
    """Return the end of a tensor's data. An unknown type is taken to need one bit per value."""
    dtype, count = record.dtype, math.prod(record.shape)
    return record.offset + (dtype.nbytes(count) if dtype else count // 8)


def _entries(part: Header, alignment: int) -> Iterator[Entry]:
    source, start = part.source, padded(part.nbytes, alignment)
    offsets = sorted({record.offset for record in part.records})
    rooms = {a: b - a for a, b in itertools.pairwise([*offsets, source.size - start])}
    forked = {id_ for id_ in _CONTESTED_IDS if _is_forked(id_, part.records, rooms, alignment)}
    records = [r._replace(dtype=None) if r.type_id in forked else r for r in part.records]
    _check_ranges(records, alignment)
    if last := max(records, key=_end, default=None):
        with located(name=last.name):
            source.require(start + _end(last), "the data")
    known = [_stored(part, start, r, r.dtype) for r in records if r.dtype]
    arrays = _resolve_byte_order(known) if part.big_endian else iter(known)
    for record in records:
        if record.dtype:
            yield Entry(record.name, record.shape, next(arrays), source_format="gguf")
        else:
            yield Entry(record.name, record.shape, _of_unknown_type(record, rooms[record.offset]))


def _is_forked(type_id: int, records: list[Record], rooms: dict[int, int], alignment: int) -> bool:
    """Return whether a type's tensors take other room than in ggml, which leaves no gaps.

    `rooms` has the bytes from each offset to the next. The file may have been cut or added to, so
    its last tensor counts only if no other has the type, and if short, only at a fork's very size.
    """
    own = [record for record in records if record.type_id == type_id and all(record.shape)]
    last = max(rooms, default=0)
    if inner := [record for record in own if record.offset != last]:
        return any(padded(_end(r), alignment) != r.offset + rooms[r.offset] for r in inner)
    if not own:
        return False
    nbytes, room = _end(own[0]) - last, rooms[last]
    if room < nbytes and (block := _FORK_BLOCKS.get(type_id)):
        forks = math.prod(own[0].shape) // block[0] * block[1]
        return room in (forks, padded(forks, alignment))
    return room > padded(nbytes, alignment)


def _check_ranges(records: list[Record], alignment: int) -> None:
    """Raise if data is misaligned or overlaps. Gaps are allowed, and equal ranges are ties."""
    previous = (0, 0)
    for record in sorted(records, key=lambda record: record.offset):
        span = (record.offset, _end(record))
        if record.offset % alignment:
            detail = f"its offset, {record.offset:,}, is not a multiple of {alignment:,}"
            raise DamagedError(f"damaged: {detail}", name=record.name)
        if span[0] == span[1] or span == previous:
            continue
        if span[0] < previous[1]:
            detail = f"its data starts at {span[0]:,}, inside a tensor that ends at {previous[1]:,}"
            raise DamagedError(f"damaged: {detail}", name=record.name)
        previous = span


def _stored(part: Header, start: int, record: Record, dtype: DType) -> StoredArray:
    shape = record.shape
    if dtype.block_size > 1:
        if not shape or shape[-1] % dtype.block_size:
            raise DamagedError(
                f"damaged: {shape_text(shape)} does not divide into {dtype}'s blocks of "
                f"{dtype.block_size}",
                name=record.name,
            )
        shape = (*shape[:-1], shape[-1] // dtype.block_size)
    return StoredArray(part.source, start + record.offset, dtype, shape)


def _of_unknown_type(record: Record, room: int) -> Unreadable:
    """Return a placeholder whose rows share the `room` before the next tensor."""
    rows, row = math.prod(record.shape[:-1]), max((1, *record.shape[-1:]))
    name = f"ggml_type_{record.type_id}"
    dtype = DType(name, "opaque", max(room // max(rows, 1), 1) * 8, None, "uint8", row)
    detail = f"ggml's tensor type {record.type_id} is unknown to this version"
    if usual := DTYPE_OF.get(record.type_id):
        detail = (
            f"type {record.type_id} is {usual} in ggml, but this file's sizes show another layout, "
            "as forks of llama.cpp write; get a file made for llama.cpp itself"
        )
    items = (*record.shape[:-1], *(dim // row for dim in record.shape[-1:]))
    return Unreadable(dtype, items, UnsupportedError(detail))


def _resolve_byte_order(arrays: list[StoredArray]) -> Iterator[Array]:
    """Yield the arrays of a big-endian file, each read in the byte order that its values show."""
    blocks = _are_swapped(array for array in arrays if array.dtype.kind == "block")
    halves = _are_swapped(array for array in arrays if array.dtype == BFLOAT16)
    for array in arrays:
        dtype = array.dtype
        if dtype.kind != "block":
            swapped = dtype != BFLOAT16 or halves is not False
            yield StoredArray(array.source, array.offset, dtype, array.shape, big_endian=swapped)
        elif blocks is False or dtype.name in _ONLY_BYTES or not array.size:
            yield array
        elif blocks and dtype.name in _SCALES:
            yield _with_scales_swapped(array)
        else:
            why = "has no agreed layout" if blocks else "may have its scales in either byte order"
            error = UnsupportedError(f"{dtype} in this big-endian file {why}")
            yield Unreadable(dtype, array.shape, error)


def _are_swapped(arrays: Iterable[StoredArray]) -> bool | None:
    """Return whether the 16-bit floats are big-endian, or None if a sample leaves any doubt."""
    scaled = [array for array in arrays if array.dtype.name in _FIRST_SCALE]
    count, spreads = 0, [0, 0]
    for array in sorted(scaled, key=lambda array: -array.size)[:_SAMPLED_TENSORS]:
        width, at = array.dtype.itemsize, _FIRST_SCALE[array.dtype.name]
        items = min(array.size, _SAMPLED_ITEMS)
        raw = array.source.read(array.offset + (array.size - items) // 2 * width, items * width)
        pairs = set(zip(raw[at::width], raw[at + 1 :: width], strict=True))
        sizes = [(a & 0x7F, b & 0x7F) for a, b in pairs if (a | b) & 0x7F]
        columns = [sorted(column) for column in zip(*sizes, strict=True)]
        if not all(column[len(column) // 2] for column in columns):
            continue  # round numbers one way are subnormal ones the other way
        count += len(sizes)
        for side, column in enumerate(columns):
            spreads[side] += sum(abs(size - column[len(column) // 2]) for size in column)
    calm, noisy = sorted(spreads)
    if noisy < max(_NOISE * count, 3 * calm, calm + _ENOUGH):
        return None
    return spreads[0] == calm


def _with_scales_swapped(array: Array) -> Array:
    def swap(_: Box, stored: list[NDArray], out: NDArray) -> None:
        blocks = as_bytes(out).reshape(-1, array.dtype.itemsize)
        blocks[...] = as_bytes(stored[0]).reshape(blocks.shape)
        for at in _SCALES[array.dtype.name]:
            blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]

    return Map(swap, [array], array.dtype, array.shape)
