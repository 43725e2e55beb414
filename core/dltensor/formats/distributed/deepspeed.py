"""DeepSpeed ZeRO 1 to 3, whose float32 weights lie flattened in the ranks' optimizer files.

At stages 1 and 2, each group's parameters lie end to end, and the ranks divide that run. At stage
3, every rank has an equal, padded piece of each parameter. The model's file has names and shapes.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.derived import concatenate
from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import Zeros
from dltensor.arrays.views import astype, reshaped
from dltensor.codecs.text import decode_label
from dltensor.files.filesystem import Folder
from dltensor.formats.base import Contents, Input, OpenFile
from dltensor.formats.distributed.pickled import (
    Saved,
    attributes,
    count,
    items,
    malformed,
    shape_of,
)
from dltensor.formats.shared.pickles.nodes import REBUILD, Call
from dltensor.formats.shared.pickles.tensors import Builder
from dltensor.formats.shared.ranks import require_files
from dltensor.model import limits
from dltensor.model.dtype import FLOAT32
from dltensor.model.errors import (
    DamagedError,
    MissingPartError,
    UnsupportedError,
    UsageError,
    located,
)
from dltensor.model.info import Shape
from dltensor.model.units import abbreviate

_OF_MODEL, _OF_RANK = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_"
_OF_OPTIMIZER = "mp_rank_00_optim_states.pt"
_NOT_KNOWN = {
    r".*expert.*\.pt|expp_rank_.*": "experts",
    r"layer_\d+-model_.*": "pipeline parallelism",
    r".*mp_rank_(?!00)\d+_.*": "model parallelism",
}


class _Flat:
    """Tensors end to end. A part is a view of their storages, and so shares their checksums."""

    def __init__(self, tensors: Iterable[tuple[Builder, Any]]) -> None:
        self._views: list[tuple[Builder, Call]] = []
        sizes = []
        for builder, node in tensors:
            tensor, array = builder.tensor_in(node), builder.plain(node)
            core = tensor and tensor.core
            if array is None or not isinstance(core, Call) or not core.name.startswith(REBUILD):
                raise malformed("flat tensor of weights")
            if array.size > 1 and (len(array.shape) != 1 or list(core.args[3]) != [1]):
                raise UnsupportedError("its weights are not flat and contiguous")
            self._views.append((builder, core))
            sizes.append(array.size)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    def parts(self, start: int, length: int) -> Iterator[Array]:
        if start + length > self.size:
            raise DamagedError(f"damaged: it ends at value {start + length:,} of {self.size:,}")
        while length > 0:
            at = bisect.bisect_right(self._starts, start) - 1
            (builder, core), taken = self._views[at], min(length, self._starts[at + 1] - start)
            offset = core.args[1] + start - self._starts[at]
            view = builder.plain(
                Call(core.name, (core.args[0], offset, (taken,), (1,), *core.args[4:]))
            )
            assert view
            yield view
            start, length = start + taken, length - taken


def _joined(parts: Iterable[Array], shape: Shape) -> Array:
    if not (parts := list(parts)):
        return Zeros(FLOAT32, shape)
    return reshaped(parts[0] if len(parts) == 1 else concatenate(parts), shape)


def _shapes(node: Any) -> dict[str, Shape]:
    return {name: shape_of(shape, "parameter's shape") for name, shape in attributes(node).items()}


def read(file: Input) -> Contents:
    raise UsageError("a DeepSpeed checkpoint is a folder; name that")


def read_folder(folder: Folder, names: list[str], open_file: OpenFile) -> Contents:
    if "latest" in names:
        latest = open_file(folder.path_of("latest"))
        tag = decode_label(latest.head).strip()
        if not tag or (inner := folder.child(f"{tag}/")) is None:
            raise MissingPartError(f'"latest" names the folder "{tag[:80]}", which is missing')
        folder, names = inner, inner.names_or([])
    for pattern, what in _NOT_KNOWN.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise UnsupportedError(
                f"this is ZeRO with {what}, which only DeepSpeed can put together"
            )
    return _Checkpoint(folder, open_file).contents


class _Checkpoint:
    def __init__(self, folder: Folder, open_file: OpenFile) -> None:
        self._folder, self._open_file, self.contents = folder, open_file, Contents()
        sharded = _OF_RANK.format(0) + _OF_MODEL
        has_others = folder.has(_OF_RANK.format(1) + _OF_MODEL)
        first = self._load(sharded if has_others or folder.has(sharded) else _OF_MODEL)
        self._model, self._builder = attributes(first.root), first.builder
        if count(self._model.get("mp_world_size", 1), "mp_world_size") > 1:
            raise UnsupportedError("this is ZeRO with model parallelism, which is not known")
        self._ranks = self._optimizers()
        stage = self._ranks[0][1].get("zero_stage")
        stage = stage.args[0] if type(stage) is Call and stage.args else stage
        if type(stage) is not int or stage not in (1, 2, 3):
            raise UnsupportedError("its optimizer's state has no zero_stage of 1, 2 or 3")
        self.contents.ranks = len(self._ranks)
        self.contents.add_metadata({"zero_stage": stage})
        groups = list(map(_shapes, items(self._model.get("param_shapes"), "param_shapes")))
        module = attributes(self._model.get("module"))
        for name in items(self._model.get("buffer_names", []), "buffer_names"):
            if type(name) is str and (buffer := self._builder.plain(module.get(name))):
                self._add(name, buffer)
        if stage == 3:
            self._add_frozen_pieces(first)
            flats = [
                _Flat((b, node) for node in items(own.get("fp32_flat_groups"), "fp32_flat_groups"))
                for b, own in self._ranks
            ]
            self._add_pieces({k: v for group in groups for k, v in group.items()}, flats)
        else:
            self._add_runs(groups)
        self._add_the_rest(module, is_whole=stage < 3)

    def _load(self, name: str) -> Saved:
        require_files(self._folder, [name])
        with located((file := self._open_file(self._folder.path_of(name))).path):
            saved = Saved.load(file.source)
        self.contents.add_file(file)
        self.contents.foreign_globals = sorted(
            {*self.contents.foreign_globals, *saved.ledger.foreign_globals()}
        )
        return saved

    def _optimizers(self) -> list[tuple[Builder, dict[str, Any]]]:
        def state(name: str) -> tuple[Builder, dict[str, Any]]:
            saved = self._load(name)
            return saved.builder, attributes(attributes(saved.root).get("optimizer_state_dict"))

        pattern = _OF_RANK + _OF_OPTIMIZER
        if any(self._folder.has(f"bf16_{pattern.format(rank)}") for rank in (0, 1)):
            pattern = f"bf16_{pattern}"
        first = state(pattern.format(0))
        stated = first[1].get("partition_count")
        counts = {
            count(n, "partition_count") for n in (stated if type(stated) is list else [stated])
        }
        if len(counts) != 1:
            raise UnsupportedError("its groups are divided among different ranks, as experts are")
        limits.TENSORS.check(world := counts.pop())
        require_files(self._folder, names := [pattern.format(rank) for rank in range(world)])
        self._paths = list(map(self._folder.path_of, names))
        return [first, *map(state, names[1:])]

    def _add(self, name: str, array: Array) -> None:
        is_narrow = array.dtype.kind == "float" and array.dtype.bits < 32
        self.contents.add(Entry.dense(name, astype(array, FLOAT32) if is_narrow else array))

    def _add_runs(self, groups: list[dict[str, Shape]]) -> None:
        key = "single_partition_of_fp32_groups"
        partitions = [(builder, items(own.get(key), key)) for builder, own in self._ranks]
        for path, (_, own) in zip(self._paths, partitions, strict=False):
            if len(own) != len(groups):
                raise DamagedError(f"it has {len(own)} groups, and the model {len(groups)}", path)
        paddings = items(self._ranks[0][1].get("param_alignment_paddings") or [], "padding")
        for at, shapes in enumerate(groups):
            flat, start = _Flat((builder, own[at]) for builder, own in partitions), 0
            gaps = items(paddings[at], "padding") if at < len(paddings) else []
            for (name, shape), gap in zip(
                shapes.items(), itertools.chain(gaps, itertools.repeat(0)), strict=False
            ):
                with located(name=name):
                    self._add(name, _joined(flat.parts(start, math.prod(shape)), shape))
                start += math.prod(shape) + count(gap, "padding")
            # A group is padded to a multiple of twice the ranks. More shows other shapes.
            if flat.size - start >= 2 * len(partitions):
                raise DamagedError(
                    f"damaged: group {at} has {flat.size:,} values, and its shapes take {start:,}"
                )

    def _add_pieces(self, shapes: dict[str, Shape], flats: list[_Flat]) -> None:
        start = 0
        for name, shape in shapes.items():
            size, parts = math.prod(shape), list[Array]()
            step = -(-size // len(flats))
            for rank, flat in enumerate(flats):
                with located(self._paths[rank], name):
                    parts += flat.parts(start, max(min(step, size - rank * step), 0))
            self._add(name, _joined(parts, shape))
            start += step
        for path, flat in zip(self._paths, flats, strict=False):
            if flat.size != start:
                raise DamagedError(
                    f"damaged: it has {flat.size:,} values, and the shapes take {start:,}", path
                )

    def _add_frozen_pieces(self, first: Saved) -> None:
        names = [_OF_RANK.format(rank) + _OF_MODEL for rank in range(len(self._ranks))]
        require_files(self._folder, names)
        if not (shapes := _shapes(self._model.get("frozen_param_shapes"))):
            return
        models = [first, *map(self._load, names[1:])]
        fragments = [attributes(attributes(m.root).get("frozen_param_fragments")) for m in models]
        flats = [
            _Flat((m.builder, own.get(name)) for name in shapes)
            for m, own in zip(models, fragments, strict=True)
        ]
        self._add_pieces(shapes, flats)

    def _add_the_rest(self, module: dict[str, Any], is_whole: bool) -> None:
        """Add the frozen weights, which stages 1 and 2 keep whole, and then the tied ones."""
        entries, lost = self.contents.entries, []
        ties = attributes(self._model.get("shared_params"))
        for name, node in module.items():
            if name not in entries and name not in ties and (array := self._builder.plain(node)):
                if is_whole:
                    self._add(name, array)
                else:
                    lost.append(f'"{name}"')
        for alias, name in ties.items():
            if type(name) is str and name in entries:
                self.contents.add(entries[name].renamed(alias))
            else:
                lost.append(f'"{alias}"')
        if lost:
            self.contents.warnings.append(f"the checkpoint has no values for {abbreviate(lost)}")
