"""Values that a model keeps in other files: one for all its tensors, or one for each."""

from __future__ import annotations

import math
import re

from dltensor.arrays.base import Array
from dltensor.arrays.stored import StoredArray, Unreadable
from dltensor.files.filesystem import Place
from dltensor.files.source import Source
from dltensor.formats.base import Input
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, DltError, NotFoundError, UnknownFormatError
from dltensor.model.info import Shape, shape_text

# A model may have thousands of files, and macOS lets a process hold 256.
_KEPT_OPEN = 32


class ExternalFiles:
    def __init__(self, model: Input) -> None:
        self._model = model
        self._found: dict[str, Source | DltError] = {}

    def array(self, keys: dict[str, str], dtype: DType, shape: Shape) -> Array:
        """A file that is absent leaves its tensors listed, since the model alone describes them."""
        if not (location := keys.get("location")):
            raise DamagedError("damaged: its data is external, but it names no file")
        offset, length = (_number(keys, key) for key in ("offset", "length"))
        if length:
            check_length(dtype, shape, length)
        if location not in self._found:
            self._found[location] = self._open(location)
        found = self._found[location]
        if isinstance(found, DltError):
            return Unreadable(dtype, shape, found)
        return StoredArray(found, offset, dtype, shape, packed=True)

    def _open(self, location: str) -> Source | DltError:
        what = f'its external data file "{location}"'
        try:
            file = self._model.neighbour(location)
        except NotFoundError as error:
            detail = f"{what} is missing ({error.detail}); it belongs beside the model"
            return NotFoundError(detail, self._model.path)
        if len(self._found) >= _KEPT_OPEN:
            file.source.close()
        if file.head.startswith(b"version https://git-lfs"):
            detail = f"{what} is a Git LFS pointer; run `git lfs pull`"
            return UnknownFormatError(detail, self._model.path)
        if len(self._found) >= _KEPT_OPEN:
            return _Reopened(file.folder.place, file.path, file.source)
        return file.source


class _Reopened(Source):
    """A file that is open only while it is being read."""

    def __init__(self, place: Place, path: str, closed: Source) -> None:
        self._place, self._path, self.name, self.size = place, path, closed.name, closed.size

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._place.open(self._path) as source:
            source.read_into(offset, out)


def _number(keys: dict[str, str], key: str) -> int:
    text = keys.get(key, "0")
    if not re.fullmatch("[0-9]{1,20}", text):
        raise DamagedError(f'damaged: the {key} of its external data is "{text[:40]}"')
    return int(text)


def check_length(dtype: DType, shape: Shape, length: int) -> None:
    """For raw bytes, within the model or not."""
    if (needed := dtype.nbytes(math.prod(shape))) != length:
        raise DamagedError(
            f"damaged: {shape_text(shape)} of {dtype} needs {needed:,} bytes, but it has {length:,}"
        )
