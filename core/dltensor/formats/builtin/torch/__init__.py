"""PyTorch checkpoints: a pickle that describes tensors, and the storages that they are views of.

`layouts` finds the pickle and the storages. `pickles` parses without importing or calling
anything, `tensors` and `numpy_objects` give its calls their meaning, and `naming` walks the result.
There is no specification; the reference is `torch/serialization.py`.
"""

from dltensor.formats.builtin.torch.layouts import read, recognizes
from dltensor.formats.builtin.torch.writer import Writer

__all__ = ["Writer", "read", "recognizes"]
