"""HDF5, and what is made of it: NetCDF-4, AnnData and Keras files.

The library handles structure; data is read and written directly wherever it can be. A tensor is
a dataset, named by its path, or a sparse group as `shared/groups.py` describes.
"""
