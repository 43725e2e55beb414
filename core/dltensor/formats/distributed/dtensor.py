"""One `.pt` file for each rank, holding that rank's pieces of DTensors or ShardedTensors."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.derived import Checked
from dltensor.arrays.entry import Entry
from dltensor.files.filesystem import Folder
from dltensor.formats.base import Contents, Input, OpenFile
from dltensor.formats.builtin.torch.checkpoint import Zipped
from dltensor.formats.distributed.pickled import (
    attributes,
    class_name,
    count,
    items,
    malformed,
    shape_of,
)
from dltensor.formats.shared.pickles import nodes
from dltensor.formats.shared.pickles.naming import Walk
from dltensor.formats.shared.pickles.nodes import Call
from dltensor.formats.shared.pickles.parser import Ledger
from dltensor.formats.shared.pickles.tensors import Builder, Tensor
from dltensor.formats.shared.ranks import assembled, box_at, require_files
from dltensor.formats.signatures import RANK_FILE
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, whole
from dltensor.model.errors import (
    DamagedError,
    NotFoundError,
    UnsupportedError,
    UsageError,
    located,
    wrong_format,
)
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.units import abbreviate

# Plain tensors up to this size are compared on listing. Larger ones must be equal, as replicas.
_MOST_COMPARED_BYTES = 1 << 20


class _Piece(NamedTuple):
    box: Box
    array: Array
    path: str


class _Rank:
    """One file. `pieces` has what it holds of each sharded tensor, of `world` ranks at least."""

    def __init__(self, file: Input) -> None:
        self.path, self.world, self.pieces = file.path, 1, dict[str, list[_Piece]]()
        if file.archive is None:
            raise wrong_format("a torch zip, as a rank's file is", file.head)
        checkpoint = Zipped(file.archive, ledger := Ledger(file.source.size))
        walk = Walk(file, ledger, checkpoint.is_big_endian(), takes_subclass=self._take)
        walk.add_root(checkpoint.load("data"))
        self.contents = walk.contents()

    def _take(self, name: str, tensor: Tensor, builder: Builder) -> bool:
        args = tensor.core.args if isinstance(tensor.core, Call) else ()
        kind = class_name(args[0]) if len(args) > 2 else ""
        if kind == "DTensor":
            found = self._of_dtensor(
                attributes(tensor.attributes), shape_of(args[2], "shape"), builder
            )
        elif kind == "ShardedTensor":
            found = self._of_sharded_tensor(items(tensor.attributes, "state"))
        else:
            return False
        self.pieces[name] = []
        for box, node in found:
            if (array := builder.plain(node)) is None:
                raise UnsupportedError("this rank's piece of it is not a plain tensor")
            if array.shape != box_shape(box) and (array.size or all(box_shape(box))):
                shapes = f"{shape_text(array.shape)}, and its place is {shape_text(box_shape(box))}"
                raise DamagedError(f"damaged: this rank's piece of it is {shapes}")
            self.pieces[name].append(_Piece(box, array, self.path))
        return True

    def _of_sharded_tensor(self, state: list[Any]) -> Iterator[tuple[Box, Any]]:
        if len(state) > 2 and nodes.is_count(
            world := attributes(state[2]).get("global_world_size")
        ):
            self.world = max(self.world, count(world, "world size"))
        for shard in map(attributes, items(state[0] if state else None, "list of shards")):
            place = attributes(shard.get("metadata"))
            offsets, sizes = (
                shape_of(place.get(key), key) for key in ("shard_offsets", "shard_sizes")
            )
            yield box_at(offsets, sizes), shard.get("tensor")

    def _of_dtensor(
        self, state: dict[str, Any], shape: Shape, builder: Builder
    ) -> Iterator[tuple[Box, Any]]:
        spec = attributes(state.get("_spec"))
        mesh, placements = attributes(spec.get("mesh")), items(spec.get("placements"), "placements")
        lengths = _mesh_shape(mesh, builder)
        self.world = max(self.world, math.prod(lengths))
        if mesh.get("_coordinate_on_dim", ()) is None:
            return  # this rank is not in the tensor's mesh
        place = shape_of(mesh.get("_coordinate_on_dim"), "place in the mesh")
        if not len(place) == len(lengths) == len(placements) or any(
            map(int.__ge__, place, lengths)
        ):
            raise malformed("place in the mesh")
        for order in items(spec.get("shard_order") or (), "shard_order"):
            axes = nodes.counts(order.args[-1] if type(order) is Call and order.args else None)
            if axes and list(axes) != sorted(axes):
                raise UnsupportedError("it has a shard_order of its own, which is not known")
        yield _local_box(shape, placements, lengths, place), state.get("_local_tensor")


def _mesh_shape(mesh: dict[str, Any], builder: Builder) -> Shape:
    """Up to torch 2.8 a mesh is a tensor of ranks, and later a layout, whose form has changed."""

    def size(node: Any, depth: int = 0) -> int:
        if type(node) is tuple and depth < 4 and len(node) < 16:
            return math.prod(size(each, depth + 1) for each in node)
        return count(node, "mesh")

    layout = attributes(mesh.get("_layout"))
    if "axes" in layout:
        return tuple(size(attributes(axis).get("shape")) for axis in items(layout["axes"], "mesh"))
    if "shape" in layout:
        return tuple(
            map(size, layout["shape"] if type(layout["shape"]) is tuple else [layout["shape"]])
        )
    if (ranks := builder.plain(mesh.get("mesh", mesh.get("_mesh")))) is None:
        raise malformed("mesh")
    return ranks.shape


def _local_box(shape: Shape, placements: list[Any], lengths: Shape, place: Shape) -> Box:
    """Narrow the whole by each shard. A strided one comes after those that follow it."""
    cuts, strided = list[tuple[int, int]](), list[tuple[int, int]]()
    for at, placement in reversed(list(enumerate(placements))):
        if (kind := class_name(placement)) == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise UnsupportedError(
                f"its placement is {kind or 'unknown'}; save it as Shard or Replicate"
            )
        fields = attributes(placement)
        if type(axis := fields.get("dim")) is not int or not -len(shape) <= axis < len(shape):
            raise malformed("placement")
        axis %= len(shape)
        later = math.prod(lengths[other] for other, cut in (*cuts, *strided) if cut == axis)
        factor = fields.get("split_factor", fields.get("_split_factor"))
        if kind == "_StridedShard" and (type(factor) is not int or factor != later):
            raise UnsupportedError("each rank has several strips of it, which is not known")
        (cuts if kind == "Shard" else strided).append((at, axis))
    box = list(whole(shape))
    for at, axis in (*reversed(cuts), *strided):
        start, stop = box[axis].start, box[axis].stop
        step = -(-(stop - start) // lengths[at])
        box[axis] = slice(*(min(start + n * step, stop) for n in (place[at], place[at] + 1)))
    return tuple(box)


def read_folder(folder: Folder, names: list[str], open_file: OpenFile, glob: str = "*") -> Contents:
    """Read the set of files that `glob` matches, or of several sets, the model's."""
    sets: dict[tuple[str, str], dict[int, str]] = {}
    for found in filter(None, (re.fullmatch(RANK_FILE, name) for name in names)):
        if fnmatch.fnmatchcase(found[0], glob):
            sets.setdefault((found[1], found[3]), {})[int(found[2])] = found[2]
    if not sets:
        raise NotFoundError(f'"{glob}" matches no file with a rank in its name, as in rank_0.pt')
    chosen = [key for key in sets if len(sets) == 1 or key[0].startswith("model")]
    if len(chosen) != 1:
        globs = abbreviate([f"'{folder.path_of(f'{start}*{end}')}'" for start, end in sets])
        raise UsageError(f"this folder has several sets of rank files; name one: {globs}")
    (start, end), numbers = chosen[0], sets[chosen[0]]
    stated = re.search(r"world_size_(\d{1,6})", start + end)

    def files(world: int) -> list[str]:
        limits.TENSORS.check(world)
        width = min(map(len, numbers.values()))
        wanted = [f"{start}{number:0{width}}{end}" for number in range(world)]
        require_files(folder, wanted)
        return wanted

    contents, ranks = Contents(), list[_Rank]()
    for name in files(max(max(numbers) + 1, int(stated[1]) if stated else 0)):
        with located((file := open_file(folder.path_of(name))).path):
            ranks.append(_Rank(file))
        contents.add_file(file)
    files(max(rank.world for rank in ranks))
    if len(ranks) > 1 and not any(rank.pieces for rank in ranks):
        raise UsageError(
            f"nothing in the files {start}*{end} says how their tensors are split, as a DTensor "
            "would; name one file, or join them with -o OUT --concat AXIS"
        )
    _gather(ranks, contents)
    return contents


def _gather(ranks: list[_Rank], contents: Contents) -> None:
    contents.absorb(ranks[0].contents)
    contents.ranks, differing = len(ranks), list[str]()
    for name in dict.fromkeys(name for rank in ranks for name in rank.contents.entries):
        holders = [rank for rank in ranks if name in rank.contents.entries]
        entry = holders[0].contents.entries[name]
        with located(name=name):
            if any(name in rank.pieces for rank in holders):
                entry = _whole(entry, holders)
            elif not entry.read_error and entry.indices is None:
                copies = [_Piece((), r.contents.entries[name].data, r.path) for r in holders]
                if entry.nbytes > _MOST_COMPARED_BYTES:
                    entry = entry.with_data(_agreed(copies))
                elif len(copies) > 1 and len({_bytes_of(copy.array) for copy in copies}) > 1:
                    differing.append(f'"{name}"')
        contents.add(entry)
    if differing:
        contents.warnings.append(
            f"{abbreviate(differing)}: not sharded, and unlike among the ranks; rank 0's is taken"
        )


def _bytes_of(array: Array) -> tuple[Shape, bytes]:
    return array.shape, array.read_all().tobytes()


def _whole(entry: Entry, holders: list[_Rank]) -> Entry:
    replicas: dict[tuple[int, ...], list[_Piece]] = {}
    for rank in holders:
        own = rank.contents.entries[entry.name]
        if (own.dtype, own.shape) != (entry.dtype, entry.shape) or entry.name not in rank.pieces:
            a, b = (f"{each.dtype} {shape_text(each.shape)}" for each in (own, entry))
            raise DamagedError(f"it is {a} here, and a sharded {b} in {holders[0].path}", rank.path)
        for piece in (piece for piece in rank.pieces[entry.name] if piece.array.size):
            corners = tuple(end for axis in piece.box for end in (axis.start, axis.stop))
            replicas.setdefault(corners, []).append(piece)
    tiles = [(copies[0].box, _agreed(copies)) for copies in replicas.values()]
    return entry.with_data(assembled(entry.dtype, entry.shape, tiles))


def _agreed(copies: list[_Piece]) -> Array:
    """Return the first of some replicas. Reading it raises if another differs."""
    first, *others = copies

    def unlike(other: _Piece) -> DamagedError:
        return DamagedError(f"its replica here differs from that in {first.path}", other.path)

    for other in others:
        if (other.array.dtype, other.array.shape) != (first.array.dtype, first.array.shape):
            raise unlike(other)

    def compare(box: Box, values: NDArray, scratch: Scratch) -> None:
        for other in others:
            with scratch.array(values.shape, other.array.dtype) as theirs:
                other.array.read(box, theirs, scratch)
                if not np.array_equal(as_bytes(theirs), as_bytes(values)):
                    raise unlike(other)

    key = tuple(other.array.identity for other in others)
    return Checked(first.array, compare, key if all(key) else None) if others else first.array
