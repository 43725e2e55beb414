"""SciPy's sparse matrices and arrays, whose pickled attributes are the parts that an npz has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry, Opaque
from dltensor.formats.shared.pickles import nodes
from dltensor.formats.shared.pickles.nodes import Call
from dltensor.model import limits
from dltensor.model.info import checked_shape

# The format of each class, in every module that has been its home.
CLASSES = {
    f"scipy.sparse.{module}{word}_{kind}": word
    for word in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
    for module in ("", f"{word}.", f"_{word}.", "_arrays.")
    for kind in ("matrix", "array")
}


def matrix_of(node: Call, array_in: Callable[[Any], Array | None]) -> Entry | Opaque:
    """Return a nameless sparse entry, or what the matrix is if it cannot be read."""
    from dltensor.formats.shared import scipy_layouts

    word, state = CLASSES[node.name], nodes.fields(node.state, 32)
    shape = nodes.counts(state.get("_shape", state.get("shape")))
    parts = {role: part for role, value in state.items() if (part := array_in(value))}
    if type(coords := state.get("coords")) is tuple and 0 < len(coords) <= limits.RANK.most:
        axes = [axis for axis in map(array_in, coords) if axis]
        if len(axes) == len(coords):
            parts["coords"] = scipy_layouts.coordinates(axes)
    layout = scipy_layouts.layout_of(word, {"shape", *parts}.__contains__)
    if layout is None or shape is None:
        return Opaque(f"SciPy sparse matrix ({word}) that is not csr, csc, coo, bsr or dia numbers")
    return layout.entry(
        "", checked_shape(shape), {role: parts[role] for role in ("data", *layout.roles)}
    )
