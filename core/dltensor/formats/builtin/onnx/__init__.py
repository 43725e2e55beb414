"""ONNX: a protobuf `ModelProto`, or a lone `TensorProto` as in ONNX's test data.

Specification: https://github.com/onnx/onnx/blob/main/onnx/onnx.proto
"""

from dltensor.formats.builtin.onnx.reader import read
from dltensor.formats.builtin.onnx.sniffing import recognizes
from dltensor.formats.builtin.onnx.writer import Writer

__all__ = ["Writer", "read", "recognizes"]
