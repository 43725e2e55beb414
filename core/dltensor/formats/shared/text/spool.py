"""Where parsed values wait: in memory while they are few, then in a nameless temporary file."""

from __future__ import annotations

from contextlib import ExitStack

from dltensor.arrays.stored import StoredArray
from dltensor.files.output import DiskFile, temporary_file
from dltensor.files.source import Source
from dltensor.kernels.bits import as_bytes
from dltensor.model.dtype import DType
from dltensor.model.errors import UsageError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

MEMORY_BYTES = 4 << 20


class Spool(Source):
    """Appended to by one thread, and then read by any. It closes with `resources`."""

    def __init__(self, name: str, resources: ExitStack) -> None:
        self.name, self.size = name, 0
        self._held: bytearray | DiskFile | None = bytearray()
        self._closing = ExitStack()
        resources.enter_context(self)

    def append(self, values: NDArray) -> None:
        data = as_bytes(np.ascontiguousarray(values)).data
        if isinstance(self._held, bytearray) and self.size + len(data) > MEMORY_BYTES:
            file = self._closing.enter_context(temporary_file(None, 0))
            file.write_at(0, self._held)
            self._held = file
        if isinstance(self._held, DiskFile):
            self._held.write_at(self.size, data)
        elif self._held is not None:
            self._held += data
        self.size += len(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._held is None:
            raise UsageError("the file has been closed", self.name)
        if isinstance(self._held, DiskFile):
            self._held.read_into(offset, out)
        else:
            out[:] = memoryview(self._held)[offset : offset + len(out)]

    def array(self, dtype: DType, shape: Shape, first_item: int = 0) -> StoredArray:
        return StoredArray(self, first_item * dtype.itemsize, dtype, shape)

    def close(self) -> None:
        self._held = None
        self._closing.close()
