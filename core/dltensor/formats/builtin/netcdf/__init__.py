"""NetCDF: the three variants of version 3 are read here, and version 4 is written.

Version 4 is HDF5 with dimension scales, and is read as that.
Specification: https://docs.unidata.ucar.edu/netcdf-c/current/file_format_specifications.html
"""
