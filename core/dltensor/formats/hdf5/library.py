"""What reading and writing both need to know about the HDF5 library."""

from __future__ import annotations

from typing import Any

# What h5py raises for an object that it cannot make sense of.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

_METADATA_CACHE_BYTES = 2 << 20


def limit_cache(file: Any) -> None:
    """The metadata cache counts sizes on disk, and takes many times that in memory."""
    config = file.id.get_mdc_config()
    config.min_size = config.initial_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
