"""What to say of pickled objects whose tensors are shown, but not with all that they mean."""

from __future__ import annotations

from typing import NamedTuple

from dltensor.formats.shared.pickles import nodes, numpy_objects
from dltensor.formats.shared.pickles.nodes import Call, Global
from dltensor.model.units import abbreviate

# The beginnings of the names of classes that mean no more than the keys and values that they hold.
_CONTAINERS = (
    "collections.",
    "builtins.set",
    "builtins.frozenset",
    "argparse.Namespace",
    "types.SimpleNamespace",
    "omegaconf.",
    "torch.optim.",
    "__torch__.",
    "torch.jit._pickle.",
    "torch.ScriptObject",
    nodes.TENSOR_SUBCLASS,
)
# Functions whose first argument is the class of what they make.
_FACTORIES = ("copyreg.", "pandas._libs.arrays.__pyx_unpickle", *numpy_objects.ARRAYS)
# Libraries whose objects mislead when they are taken apart, and how.
_MISLEADING = {
    "pandas.": "pandas keeps a table's columns transposed, out of order and without names, so "
    "save {name: table[name].to_numpy() for name in table} instead",
    "joblib.numpy_pickle.NDArrayWrapper": "joblib before 0.10 keeps each array in a .npy file "
    "beside this one",
}


class Doubt(NamedTuple):
    """`name` is the object's name in the listing. `text` is shared by objects of one kind."""

    name: str
    text: str


def class_of(node: Call) -> str:
    """Return the name of the class that a call makes, or else that of the function."""
    if node.name.startswith(_FACTORIES) and node.args and type(node.args[0]) is Global:
        return node.args[0].name
    return node.name


def is_container(node: Call) -> bool:
    """Return whether an object is known to be only its items or attributes."""
    if node.name in numpy_objects.ARRAYS:
        return not numpy_objects.has_records(node)
    is_collection = node.name in nodes.MAPPINGS or bool(node.items or node.appended)
    return is_collection or class_of(node).startswith(_CONTAINERS)


def taken_apart(name: str, node: Call, has_bulk: bool) -> Doubt | None:
    """Return the doubt about an object of an unknown class, or None if it is only settings.

    `has_bulk` says whether it holds tensors, or long values that are not shown.
    """
    kind = class_of(node)
    advice = next((f"; {how}" for start, how in _MISLEADING.items() if kind.startswith(start)), "")
    text = f"{kind} is not understood, so only its loose parts are shown{advice}"
    return Doubt(name, text) if has_bulk or advice else None


def subclassed(name: str, kind: str) -> Doubt:
    return Doubt(name, f"{kind} is read as a plain array, without what its class adds")


def masked(name: str) -> Doubt:
    return Doubt(name, "a masked array; its values count only where the tensor NAME.mask is false")


def warnings_of(doubts: list[Doubt]) -> list[str]:
    """Return one warning for each kind of doubt, with the names that it is about."""
    names: dict[str, list[str]] = {}
    for name, text in doubts:
        names.setdefault(text, []).append(f'"{name}"')
    return [f"{abbreviate(each)}: {text}" for text, each in names.items()]
