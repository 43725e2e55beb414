"""Takes apart the inert nodes of a checkpoint's pickles, and names what is not as it should be."""

from __future__ import annotations

from typing import Any, NamedTuple

from dltensor.files.source import Source
from dltensor.files.zip.reader import ZipArchive
from dltensor.formats.builtin.torch.checkpoint import Zipped
from dltensor.formats.shared.pickles import nodes
from dltensor.formats.shared.pickles.nodes import Call
from dltensor.formats.shared.pickles.parser import Ledger
from dltensor.formats.shared.pickles.tensors import Builder
from dltensor.model.errors import DamagedError
from dltensor.model.info import Shape, checked_shape


class Saved(NamedTuple):
    """What one call of `torch.save` wrote."""

    root: Any
    builder: Builder
    ledger: Ledger

    @staticmethod
    def load(source: Source) -> Saved:
        checkpoint = Zipped(ZipArchive(source), ledger := Ledger(source.size))
        builder = Builder(source.name, checkpoint.is_big_endian(), lambda _: None)
        return Saved(checkpoint.load("data"), builder, ledger)


def malformed(what: str) -> DamagedError:
    return DamagedError(f"damaged: its {what} is missing or malformed")


def class_name(node: Any) -> str:
    """Return the last step of the name of an object's class, which torch moves among modules."""
    is_made = type(node) is Call and node.name.startswith("copyreg.") and node.args
    return str(getattr(node.args[0] if is_made else node, "name", "")).rpartition(".")[2]


def attributes(node: Any) -> dict[str, Any]:
    """Return the items of a dict, or the attributes of an object, whether it has slots or not."""
    if type(node) is Call and node.name not in nodes.MAPPINGS:
        node = node.state
    states = node if type(node) is tuple else (node,)
    return {key: value for state in states for key, value in nodes.fields(state).items()}


def items(node: Any, what: str) -> list[Any]:
    if type(node) not in (list, tuple):
        raise malformed(what)
    return list(node)


def count(node: Any, what: str) -> int:
    if not nodes.is_count(node):
        raise malformed(what)
    return int(node)


def shape_of(node: Any, what: str) -> Shape:
    if (found := nodes.counts(node)) is None:
        raise malformed(what)
    return checked_shape(found)
