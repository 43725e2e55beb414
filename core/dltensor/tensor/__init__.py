"""Tensors in memory: handles, MXTensor, and their exchange with other libraries by DLPack."""
