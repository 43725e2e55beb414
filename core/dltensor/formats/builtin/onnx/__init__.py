"""ONNX: a protobuf `ModelProto`, or a lone `TensorProto` as in ONNX's test data.

Specification: https://github.com/onnx/onnx/blob/main/onnx/onnx.proto
"""
