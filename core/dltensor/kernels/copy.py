"""Copies between arrays whose axes may run in different orders."""

from __future__ import annotations

from dltensor.model.box import tiles, whole
from dltensor.model.lazy import NDArray, np

# Items along the target's and the source's fastest axes. The first is also the number of source
# cache lines in use at once, and rows a power of two apart compete for the same few cache sets.
_TILE_ALONG_TARGET, _TILE_ALONG_SOURCE = 128, 512


def copy_array(target: NDArray, source: NDArray) -> None:
    """`np.copyto`, but in tiles where a plain walk would miss the cache at every item."""
    if target.size <= _TILE_ALONG_TARGET * _TILE_ALONG_SOURCE:
        np.copyto(target, source)
        return
    written, read = _fastest_axis(target), _fastest_axis(source)
    if written == read:
        np.copyto(target, source)
        return
    tile = list(target.shape)
    tile[written], tile[read] = _TILE_ALONG_TARGET, _TILE_ALONG_SOURCE
    if target.shape[read] < _TILE_ALONG_TARGET // 4:  # thin: longer tiles keep the calls few
        tile[written] *= _TILE_ALONG_SOURCE // target.shape[read]
    for box in tiles(whole(target.shape), tuple(tile)):
        # Gathering the tile first reads whole source lines, and leaves them packed in cache.
        np.copyto(target[box], source[box].copy(order="K"))


def _fastest_axis(array: NDArray) -> int:
    long_axes = [axis for axis, dim in enumerate(array.shape) if dim > 1]
    return min(long_axes, key=lambda axis: abs(array.strides[axis]))
