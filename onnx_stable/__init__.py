"""Rewrite numerically naive subgraphs of ONNX models, and prove the fix."""
