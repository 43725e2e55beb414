"""Writes NetCDF-4: HDF5 in which every axis has a scale, with only what NetCDF's library reads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from dltensor.arrays.entry import Attribute
from dltensor.arrays.views import astype
from dltensor.formats.base import as_text
from dltensor.formats.shared.hdf5.writer import Hdf5Writer
from dltensor.model.dtype import DTYPES
from dltensor.model.errors import UnsupportedError


class Writer(Hdf5Writer):
    is_netcdf = True

    def lay_out(self) -> int:
        entries = self.contents.entries
        for name, entry in entries.items():
            if entry.dtype == "bool":
                marked = {**entry.attributes, "dtype": Attribute("bool")}
                entry = entry.with_data(astype(entry.data, DTYPES["int8"]))
                entries[name] = replace(entry, attributes=marked)
                self.warn("NetCDF has no bool, so it is int8, marked as xarray marks it", name)
        for name, found in self.contents.opaque.items():
            if found.items and found.items.dtype.kind == "S" and found.items.dtype.itemsize > 1:
                self.warn("NetCDF's library reads these bytes as text", name)
        nbytes = super().lay_out()
        for name, why in self.scales.unfit.items():
            raise UnsupportedError(f"NetCDF cannot hold it: {why}", name=name)
        return nbytes

    def stored_attribute(self, key: str, attribute: Attribute) -> Any:
        value = super().stored_attribute(key, attribute)
        if isinstance(value, np.ndarray) and value.ndim > 1:
            value = as_text(attribute.value)
        if isinstance(value, np.ndarray) and value.dtype in (bool, np.float16):
            return value.astype(np.int8 if value.dtype == bool else np.float32)
        if isinstance(value, str) and value and not key.endswith("@_FillValue"):
            # This is NetCDF's char. Its Fortran library cannot read text of any length.
            return np.array(data := value.encode(), h5py.string_dtype("ascii", len(data)))
        return value
