"""HDF5, through h5py. The library handles structure; plain data is read and written directly.

A tensor is a dataset, named by its path. A sparse tensor is a group in AnnData's convention:
datasets for its parts, and the attributes `encoding-type`, `encoding-version` and `shape`.
"""

from dltensor.formats.hdf5.reader import read
from dltensor.formats.hdf5.writer import Writer

__all__ = ["Writer", "read"]
