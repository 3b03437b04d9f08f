"""Rewrites a bundled PyTorch export, and shows its values before and after."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import onnxruntime

MODEL = Path(__file__).parents[1] / "models" / "preference.onnx"
MARGINS = [-200, -18, -15, -2, 2, 20]


def scores(model: Path) -> list[float]:
    feeds = {"chosen": np.array(MARGINS, np.float32), "rejected": np.zeros(6, np.float32)}
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return list(session.run(None, feeds)[0])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fixed = Path(folder) / "fixed.onnx"
        print("$ onnx-stable rewrite models/preference.onnx -o fixed.onnx --verify", flush=True)
        command = ["rewrite", str(MODEL), "-o", str(fixed), "--verify"]
        subprocess.run([sys.executable, "-m", "onnx_stable", *command], check=True, cwd=folder)
        columns = zip(MARGINS, scores(MODEL), scores(fixed), strict=True)
    print(f"\nF.logsigmoid(x)\n{'x':>6}{'before':>16}{'after':>16}{'true':>16}")
    for margin, before, after in columns:
        true = float(-(1 + Decimal(-margin).exp()).ln())
        print(f"{margin:>6}{before:>16.7g}{after:>16.7g}{true:>16.7g}")


if __name__ == "__main__":
    main()
