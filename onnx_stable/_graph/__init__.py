"""A thin index over the ONNX protobuf, a builder of planned nodes, and an editor."""
