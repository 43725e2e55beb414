"""PyTorch checkpoints: a pickle that describes tensors, and the storages that they are views of.

`reader` finds the pickle and the storages, and `formats/shared/pickles` reads them. There is no
specification; the reference is `torch/serialization.py`.
"""
