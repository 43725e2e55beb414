"""Tells a model from a lone tensor, and both from other files. Neither has a magic number."""

from __future__ import annotations

import itertools
import re
from typing import Literal

from dltensor.formats.base import Input
from dltensor.formats.shared.protobuf import FIXED32, FIXED64, VARINT, Field, Wire, tag
from dltensor.model.errors import DamagedError, TruncatedError

_FIELDS_LOOKED_AT = 100
_FIRST_NUMBER, _DATA_TYPE, _PRODUCER, _GRAPH = tag(1, VARINT), tag(2, VARINT), tag(2), tag(7)
_IN_MODEL = {_FIRST_NUMBER, tag(5, VARINT), *map(tag, (2, 3, 4, 6, 7, 8, 14, 20, 25, 26))}
_IN_GRAPH = set(map(tag, (1, 2, 5, 10, 11, 12, 13, 14, 15, 16)))
# Field 3 is left out: what has one is a sequence or an optional, whose field 2 is a number too.
_IN_TENSOR = {
    *(tag(number, VARINT) for number in (1, 2, 5, 7, 11, 14)),
    *map(tag, (1, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16)),
    tag(4, FIXED32),
    tag(10, FIXED64),
}
_LAST_IN_TENSOR = 16
_TEXT = rb"[^\0-\x08\x0e-\x1f]*"

# A `stub` is the first few bytes of either, which might also be something else.
Kind = Literal["model", "tensor", "stub"]


def recognizes(file: Input) -> bool:
    return kind_of(file) in ("model", "tensor")


def kind_of(file: Input) -> Kind | None:
    if re.fullmatch(_TEXT, file.head):
        return None
    wire = Wire(file.source)
    fields, ending = _first_fields(wire)
    keys = [key for key, _, _ in fields]
    if _DATA_TYPE in keys:
        # Fields newer than ours are believed only of a file that is sound to its end.
        known = [key for key in keys if ending != "whole" or key >> 3 <= _LAST_IN_TENSOR]
        _, start, end = fields[keys.index(_DATA_TYPE)]
        is_sound = ending != "damaged" or (len(keys) > 2 and keys[0] == _FIRST_NUMBER)
        return "tensor" if is_sound and end - start == 1 and set(known) <= _IN_TENSOR else None
    if _GRAPH in keys:
        at = keys.index(_GRAPH)
        _, start, end = fields[at]
        inner = wire.take(start, min(end, start + 1))
        if keys[0] == _FIRST_NUMBER or ending == "whole":
            return "model" if keys[0] in _IN_MODEL and set(inner) <= _IN_GRAPH else None
    if ending == "damaged" or file.head[0] not in (_FIRST_NUMBER, _DATA_TYPE):
        return None
    texts = [wire.take(a, min(b, a + 256)) for key, a, b in fields if key == _PRODUCER]
    if not set(keys) <= _IN_MODEL or not all(re.fullmatch(_TEXT, text) for text in texts):
        return None  # such as TensorFlow's saved_model.pb, whose field 2 is a message
    return "model" if texts and len(texts[0]) > 3 and texts[0].isascii() else "stub"


def _first_fields(wire: Wire) -> tuple[list[Field], Literal["whole", "cut", "damaged"]]:
    fields: list[Field] = []
    try:
        for field in itertools.islice(wire.fields(*wire.whole, cut=True), _FIELDS_LOOKED_AT):
            fields.append(field)
    except TruncatedError:
        return fields, "cut"
    except DamagedError:
        return fields, "damaged"
    return fields, "cut" if fields[-1][2] > wire.source.size else "whole"
