"""Measures the library's own allocators, copies, casts and loads. One module for each suite."""
