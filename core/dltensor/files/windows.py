"""Sources that are a stretch of another, read through or held in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dltensor.files.source import Source

_STEP = 1 << 20
_MOST_GATHERED = 32 << 20


class Window(Source):
    """`size` bytes from `start`, counted from 0."""

    __slots__ = ("_inner", "_start", "name", "sequential", "size")

    def __init__(self, inner: Source, start: int, size: int, what: str) -> None:
        inner.require(start + size, what)
        self._inner, self._start, self.name, self.size = inner, start, inner.name, size
        self.sequential = inner.sequential

    def announce(self, offset: int, nbytes: int) -> bool:
        return self._inner.announce(self._start + offset, nbytes)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        self._inner.read_into(self._start + offset, out)


class Held(Source):
    """Bytes in memory."""

    __slots__ = ("_data", "name", "size")

    def __init__(self, data: memoryview, name: str) -> None:
        self._data, self.name, self.size = data, name, len(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        out[:] = self._data[offset : offset + len(out)]


class Gathered(Source):
    """The same bytes as `inner`, of which one stretch has been fetched in one read."""

    __slots__ = ("_held", "_inner", "_start", "name", "size")

    def __init__(self, inner: Source, start: int, stop: int) -> None:
        self._inner, self._start, self.name, self.size = inner, start, inner.name, inner.size
        self._held = read_view(inner, start, stop - start)

    def read_into(self, offset: int, out: memoryview) -> None:
        at = offset - self._start
        if 0 <= at <= len(self._held) - len(out):
            out[:] = self._held[at : at + len(out)]
        else:
            self._inner.read_into(offset, out)


def gathered(source: Source, spans: Iterable[tuple[int, int]]) -> Source:
    """A source in which these (offset, size) spans cost one read, if they are small and close."""
    spans = list(spans)
    if len(spans) < 2 or any(size > _STEP for _, size in spans):
        return source
    start, stop = min(at for at, _ in spans), max(at + size for at, size in spans)
    is_dense = stop - start <= min(4 * sum(size for _, size in spans) + (1 << 16), _MOST_GATHERED)
    return Gathered(source, start, stop) if is_dense and stop <= source.size else source


def read_view(source: Source, offset: int, nbytes: int) -> memoryview:
    """`Source.read` without its second copy."""
    source.require(offset + nbytes, "the data")
    view = memoryview(bytearray(nbytes))
    source.read_into(offset, view)
    return view


def steps_of(source: Source) -> Iterator[memoryview]:
    """All of a source, a little at a time."""
    for offset in range(0, source.size, _STEP):
        yield read_view(source, offset, min(_STEP, source.size - offset))
