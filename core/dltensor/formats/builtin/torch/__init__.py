"""PyTorch checkpoints: a pickle that describes tensors, and the storages that they are views of.

`reader` finds the pickle and the storages. `pickles` parses without importing or calling
anything, `tensors` and `numpy_objects` give its calls their meaning, and `naming` walks the result.
There is no specification; the reference is `torch/serialization.py`.
"""
