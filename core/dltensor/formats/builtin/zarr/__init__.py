"""Zarr, versions 2 and 3 (https://zarr-specs.readthedocs.io), with no Zarr library.

A store is a tree of folders. Each is a group or an array, as its JSON says: `zarr.json`, or in
version 2 `.zgroup` or `.zarray` beside `.zattrs`. An array has a file for each chunk, or for each
shard of chunks, and an absent chunk means the fill value. A tensor is an array, named by its
path, or a sparse group as `shared/groups.py` describes.
"""
