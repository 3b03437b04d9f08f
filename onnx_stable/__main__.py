"""`python -m onnx_stable` is the `onnx-stable` command."""

import sys

from onnx_stable._cli import main

sys.exit(main())
