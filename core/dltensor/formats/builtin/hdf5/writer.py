"""Writes HDF5 with the writer that NetCDF-4 shares."""

from __future__ import annotations

from dltensor.formats.shared.hdf5.writer import Hdf5Writer


class Writer(Hdf5Writer):
    def lay_out(self) -> int:
        is_anndata = "encoding-type" in self.contents.groups[""]
        if self.options.file_name.lower().endswith(".h5ad") and not is_anndata:
            self.warn("the input is no AnnData, so this is plain HDF5, which anndata will not open")
        return super().lay_out()
