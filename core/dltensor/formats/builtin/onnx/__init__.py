"""ONNX: a protobuf `ModelProto`, or a lone `TensorProto` as in ONNX's test data.

Specification: https://github.com/onnx/onnx/blob/main/onnx/onnx.proto
"""

from dltensor.formats.builtin.onnx.reader import read, recognizes
from dltensor.formats.builtin.onnx.writer import Writer

__all__ = ["Writer", "read", "recognizes"]
