"""A `.npy` file: one array, or several where `np.save` was called again on an open file."""

from __future__ import annotations

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Opaque
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.formats.shared import npy
from dltensor.model import limits
from dltensor.model.info import Other
from dltensor.model.units import pluralize


def read(file: Input) -> Contents:
    source, contents, objects = file.source, Contents(nameless=True), npy.ObjectArrays(file)
    found: dict[str, Array | Opaque] = {}
    start = count = 0
    while True:
        array, end = npy.parse(source, start)
        if isinstance(array, Opaque) and not end and (at := npy.pickle_start(source, start)):
            end = objects.parse(str(count), array.kind, source, at)
        else:
            found[str(count)] = array
        limits.TENSORS.check(count := count + 1)
        if not end or not (left := source.size - end):
            break
        if source.read(start := end, min(left, len(npy.MAGIC))) != npy.MAGIC:
            contents.others.append(Other("(trailing data)", pluralize(left, "byte")))
            break
    for number, array in found.items():
        contents.add_named(file.stem if count == 1 else number, array)
    objects.add_to(contents, is_whole_file=count == 1)
    # The keys in a pickle are real names.
    contents.nameless = contents.entries.keys() <= {file.stem, *found}
    return contents


class Writer(ContiguousWriter):
    packs_sub_bytes = False

    def lay_out(self) -> int:
        if self.contents.entries:
            ((name, entry),) = self.contents.entries.items()
            self.header, array = npy.header_for(entry.dtype, entry.shape), entry.data
            self.changes += npy.caveats([entry.dtype])
        else:
            ((name, found),) = self.contents.opaque.items()
            self.header, array = npy.header_and_values(name, found)
        self._values = name, array
        return len(self.header) + array.memory_nbytes

    def parts(self) -> list[tuple[str, Array]]:
        return [self._values]
