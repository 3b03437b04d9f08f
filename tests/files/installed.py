"""Uses an installation of onnx-stable as a user would. Run by .ci/packaging, not by pytest.

python installed.py complete   # with the library and onnxruntime
python installed.py bare       # with neither
"""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import onnx_stable

MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    g (float[N] x) => (float[N] y) { p = Sigmoid (x)  y = Log (p) }
"""
FEED = {"x": np.array([-1000, -120, -20, 0, 20], np.float32)}


def command(*arguments, status=0):
    program = Path(sys.executable).with_name("onnx-stable")
    run = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    assert run.returncode == status, run.stderr
    return run.stdout + run.stderr


def assert_right(runner):
    truth = -np.logaddexp(0, -FEED["x"].astype(np.float64))
    np.testing.assert_allclose(runner.run(None, FEED)[0], truth, rtol=1e-6)


def failure_of(action):
    try:
        action()
    except Exception as error:
        return str(error)
    raise AssertionError("it should have failed")


def bare():
    assert importlib.util.find_spec("onnxruntime") is None
    for mode in ("standard", "custom"):
        assert_right(ReferenceEvaluator(f"{mode}.onnx"))
    assert "C++ compiler" in failure_of(onnx_stable.library_path)
    info = command("info")
    assert "C++ compiler" in info and "[cpu]" in info
    assert "[cpu]" in command("verify", "naive.onnx", "standard.onnx", status=2)


def complete():
    import onnxruntime

    for mode in ("standard", "custom"):
        assert_right(onnxruntime.InferenceSession(f"{mode}.onnx"))
        command("verify", "naive.onnx", f"{mode}.onnx")
    # With the embedded standard form gone, only the library's kernel can run the node.
    model = onnx.load("custom.onnx")
    del model.functions[:]
    content = model.SerializeToString()
    assert "LogSigmoid" in failure_of(lambda: onnxruntime.InferenceSession(content))
    assert_right(onnx_stable.session(model))
    assert str(onnx_stable.library_path()) in command("info")
    command("verify", "naive.onnx", "custom.onnx", "--report", "report.html")


def main():
    assert Path(onnx_stable.__file__).is_relative_to(sys.prefix)
    tops = {file.parts[0] for file in importlib.metadata.files("onnx-stable")}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"onnx_stable", ".."}, tops
    onnx.save(onnx.parser.parse_model(MODEL), "naive.onnx")
    for mode in ("standard", "custom"):
        report = command("rewrite", "naive.onnx", "-o", f"{mode}.onnx", "--mode", mode)
        assert "1 site rewritten" in report
    command("check", "naive.onnx", status=1)
    {"bare": bare, "complete": complete}[sys.argv[1]]()
    print("ok")


if __name__ == "__main__":
    main()
