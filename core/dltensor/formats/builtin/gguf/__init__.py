"""GGUF: a header of typed metadata and a tensor table, padding, then the aligned data.

    "GGUF", u32 version, u64 tensor count, u64 key count
    each key:     string, u32 value type, value
    each tensor:  string, u32 rank, u64 dims (fastest first), u32 ggml type, u64 offset in the data

A string is a u64 length and bytes. An array is a u32 value type, a u64 count and the items.
Specification: https://github.com/ggml-org/ggml/blob/master/docs/gguf.md
"""
