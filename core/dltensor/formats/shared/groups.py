"""What HDF5 and Zarr share: a tree of groups with attributes, and AnnData's sparse groups.

A sparse tensor is a group that holds its parts, with the attributes `encoding-type`,
`encoding-version` and `shape`. The names for row_sparse and coo are ours.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Attribute, Entry, Items, Opaque
from dltensor.arrays.sparse import sparse_entry
from dltensor.arrays.stored import Unreadable, Zeros
from dltensor.arrays.unwritten import MOST_INDEX_BYTES
from dltensor.formats.base import Contents
from dltensor.model import limits
from dltensor.model.dtype import UINT8
from dltensor.model.errors import CollisionError, DamagedError, DltError
from dltensor.model.info import Shape, checked_shape
from dltensor.model.lazy import np
from dltensor.model.storage import COO, CSC, CSR, DENSE, ROW_SPARSE

_ENCODINGS = {
    CSR: "csr_matrix",
    CSC: "csc_matrix",
    ROW_SPARSE: "row_sparse_array",
    COO: "coo_array",
}
_STYPE_OF = {encoding: stype for stype, encoding in _ENCODINGS.items()}
_STYPE_OF |= {"csr": CSR, "csc": CSC}  # before AnnData 0.7
SPARSE_KEYS = ("encoding-type", "encoding-version", "shape", "h5sparse_format", "h5sparse_shape")

NULL = Opaque(
    "AnnData's placeholder for None", (), Items("null", None, lambda _: np.zeros((), bool))
)


class Visits:
    """The groups seen by a walk. Groups that each link twice to the next make it exponential."""

    _REPEATS = limits.Limit("the number of links in groups that were already listed", 100_000)

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._repeats = 0

    def note(self, ancestors: tuple[Hashable, ...], links: int) -> None:
        """Count entering the last of `ancestors`, which start at the root. Raise past a limit."""
        limits.NESTING.check(len(ancestors) - 1)
        if ancestors[-1] in self._seen:
            self._repeats += links
            self._REPEATS.check(self._repeats)
        self._seen.add(ancestors[-1])


def sparse_attributes(entry: Entry) -> dict[str, Any]:
    values = _ENCODINGS[entry.stype], "0.1.0", list(entry.shape)
    return dict(zip(SPARSE_KEYS, values, strict=False))


def sparse_group(
    name: str, attributes: Mapping[str, Any], part_named: Callable[[str], Array | Opaque | None]
) -> Entry | None:
    """Return the sparse tensor that a group stands for, or None if it is a plain group."""
    stype = _STYPE_OF.get(str(attributes.get("encoding-type", attributes.get("h5sparse_format"))))
    shape = attributes.get("shape", attributes.get("h5sparse_shape"))
    if stype is None or not isinstance(shape, list):
        return None
    parts = {}
    for role in stype.parts:
        if (part := part_named(role)) is None:
            raise DamagedError(f"damaged: this {stype} group has no array {role}")
        if isinstance(part, Opaque):
            return None
        if part.shape == (0,) and part.read_error:
            raise part.read_error  # from `undescribed`, whose shape would only mislead
        if role in MOST_INDEX_BYTES:
            part.check_written(MOST_INDEX_BYTES[role])
        parts[role] = part
    return sparse_entry(name, stype, checked_shape(shape), parts)


def undescribed(error: DltError) -> Array:
    """Return a placeholder for a node too damaged to describe, which may have been a tensor."""
    return Unreadable(UINT8, (0,), error)


def arrays_of(entry: Entry, path: str) -> Iterator[tuple[str, Array]]:
    """Yield the path and the array of each part of the tensor at `path`."""
    for role, part in entry.parts.items():
        yield path if entry.stype == DENSE else f"{path}/{role}", part


def parents_of(path: str) -> list[str]:
    """Return the paths of the groups above `path`, outermost first and without the root."""
    steps = path.split("/", limits.NESTING.most + 1)[:-1]  # nothing can lie any deeper
    return list(itertools.accumulate(steps, "{}/{}".format))


def tensor_above(path: str, tensors: Container[str]) -> str | None:
    return next((parent for parent in parents_of(path) if parent in tensors), None)


def check_not_inside(path: str, tensors: Container[str], title: str) -> None:
    if (clash := tensor_above(path, tensors)) is not None:
        raise CollisionError(
            f"{title} would need \"{clash}\" to be both a tensor and a group; use --rename 's|/|.|'"
        )


def labelled(found: Opaque, attributes: Mapping[str, Attribute]) -> Opaque:
    """Return strings or records with a file's attributes, as `Entry.with_attributes` does."""
    if found.items is None or found.shape is None:
        return found
    like = Entry.dense("", Zeros(UINT8, found.shape)).with_attributes(attributes)
    return found._replace(dims=like.dims, attributes=like.attributes)


def add_node(
    contents: Contents, path: str, tensor: Entry | None, attributes: dict[str, Attribute]
) -> None:
    """Add a tensor with its attributes, or else the attributes of the group at `path`."""
    if tensor:
        bookkeeping = () if tensor.stype == DENSE else SPARSE_KEYS
        own = {name: found for name, found in attributes.items() if name not in bookkeeping}
        contents.add(tensor.with_attributes(own))
    elif attributes:
        contents.groups[path] = attributes | contents.groups.get(path, {})


def _made_up(shape: Shape) -> Iterator[str]:
    """Yield a name for each axis. Equal names mean equal lengths, and none comes twice."""
    for axis, length in enumerate(shape):
        earlier = shape[:axis].count(length)
        yield f"unnamed_{length}_{earlier + 1}" if earlier else f"unnamed_{length}"


def dimension_names(dims: Sequence[str | None] | None, shape: Shape) -> list[str]:
    """Name every axis, since neither xarray nor NetCDF opens a group in which one lacks a name."""
    pairs = zip(dims or [None] * len(shape), _made_up(shape), strict=True)
    return [name or stand_in for name, stand_in in pairs]


def dims_of(names: object, shape: Shape) -> list[Any] | None:
    """The reverse of `dimension_names`."""
    if not isinstance(names, list) or len(names) != len(shape):
        return None
    dims = [None if a == b else a for a, b in zip(names, _made_up(shape), strict=True)]
    return dims if any(dims) else None
