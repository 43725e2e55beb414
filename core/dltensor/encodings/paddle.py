"""Paddle's bfloat16, which it saves as numpy's uint16."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import reinterpreted
from dltensor.arrays.views import astype
from dltensor.encodings.base import PADDLE_BFLOAT16, Encoded, Hints
from dltensor.model.dtype import BFLOAT16, FLOAT32


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    marked = (node.inputs for node in hints.nodes if node.op_type == PADDLE_BFLOAT16)
    for entry in (entries[name] for names in marked for name in names if name in entries):
        result = entry.with_data(astype(reinterpreted(entry.data, BFLOAT16), FLOAT32))
        yield Encoded(entry.name, "paddle", (entry.name,), (result,))
