"""Flax's msgpack checkpoints: one value, usually maps within maps, with arrays for leaves.

    array     extension 1, holding the msgpack list [shape, dtype name, bytes in C order]
    scalar    extension 3, the same for a numpy scalar; extension 2 is [real, imaginary]
    chunked   {"__msgpack_chunked_array__": true, "shape": {"0": ...}, "chunks": {"0": ...}}

Sub-byte values take a byte each. Specification: `flax/serialization.py` in Flax's source.
"""
