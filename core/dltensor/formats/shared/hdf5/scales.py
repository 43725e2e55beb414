"""Plans the dimension scales that name a file's axes, as NetCDF-4 lays them out.

A dimension is a dataset of its name, in the group of its variables or in one above: the coordinate
variable, or else an unwritten placeholder. A variable that only has its name gets a prefix.
"""

from __future__ import annotations

from collections.abc import Collection

from dltensor.arrays.entry import Entry, Opaque
from dltensor.formats.shared.groups import dimension_names, parents_of

NOT_A_COORDINATE = "_nc4_non_coord_"
PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable."


class Scales:
    """The scales for the given arrays. `groups` are the paths that no scale may take.

    `of` has the path of a scale for each axis of each array, and `lengths` those of all scales.
    `placeholders` are the scales that are no array. `unfit` says why an array could get none.
    """

    def __init__(self, arrays: dict[str, Entry | Opaque], groups: Collection[str]) -> None:
        self.of: dict[str, list[str]] = {}
        self.unfit: dict[str, str] = {}
        self._groups = groups
        names = {path: dimension_names(a.dims, a.shape or ()) for path, a in arrays.items()}
        self.lengths = {
            path: (arrays[path].shape or ())[0]
            for path, dims in names.items()
            if dims == [path.rpartition("/")[2]]
        }
        coordinates = set(self.lengths)
        for path in sorted(arrays, key=lambda path: path.count("/")):
            try:
                sides = zip(names[path], arrays[path].shape or (), strict=True)
                self.of[path] = [self._scale(path, dim, length) for dim, length in sides]
            except ValueError as error:
                self.unfit[path] = str(error)
        used = {scale for scales in self.of.values() for scale in scales}
        self.placeholders = [at for at in self.lengths if at in used and at not in coordinates]
        self._displaced = set(self.placeholders)

    def _scale(self, path: str, dim: str, length: int) -> str:
        if "/" in dim or "\0" in dim or dim == ".":
            raise ValueError(f'a dimension cannot be named "{dim}"')
        places = [dim, *(f"{group}/{dim}" for group in parents_of(path))]
        nearest = next((place for place in reversed(places) if place in self.lengths), None)
        if nearest is not None and self.lengths[nearest] == length:
            return nearest
        if places[-1] in self.lengths:
            lengths = f"{length:,} here, and {self.lengths[places[-1]]:,} elsewhere"
            raise ValueError(
                f'its dimension "{dim}" is {lengths}; --isel {dim}=SLICE cuts all alike'
            )
        if places[-1] in self._groups:
            raise ValueError(f'its dimension "{dim}" has the name of a group')
        self.lengths[places[-1]] = length
        return places[-1]

    def stored_path(self, path: str) -> str:
        group, slash, name = path.rpartition("/")
        return f"{group}{slash}{NOT_A_COORDINATE}{name}" if path in self._displaced else path
