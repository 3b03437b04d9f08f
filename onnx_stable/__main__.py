"""`python -m onnx_stable` is the `onnx-stable` command."""

import sys

from onnx_stable._cli import script

sys.exit(script())
