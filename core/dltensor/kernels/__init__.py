"""Arithmetic on arrays in memory. Nothing here knows of files, devices or threads."""
