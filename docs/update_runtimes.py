"""Measures the table in runtimes.md again: `python docs/update_runtimes.py`.

It needs the corpus in ../shared, micromamba for WebGPU's software driver, and
`pip install tract opencv-python-headless onnxslim onnxscript` and `pip install --no-deps openvino
onnxruntime-ep-webgpu`. With `--via`, it runs one route instead, and takes elsewhere.py's arguments.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).with_name("runtimes.md")
TOOLS = Path(__file__).resolve().parents[2] / "shared" / "tools"
HEADER = "| Runtime or tool | Version | Standard mode | Custom mode |\n|---|---|---|---|\n"
OLD_RUNTIMES = {"1.23.2": "numpy", "1.17.0": "numpy<2"}
# The route, its title, its package, and whether it can take local functions.
ROUTES = [
    ("webgpu", "onnxruntime, WebGPU", "onnxruntime-ep-webgpu", True),
    ("openvino", "OpenVINO, CPU", "openvino", False),
    ("tract", "tract", "tract", False),
    ("opencv", "OpenCV", "opencv-python-headless", False),
    ("onnxslim", "onnxslim", "onnxslim", True),
    ("onnxscript", "onnxscript's optimiser", "onnxscript", True),
    ("inliner", "onnx's inliner", "onnx", True),
    ("opset21", "onnx's version converter, to opset 21", "onnx", False),
    ("float16", "onnxruntime's float16 converter", "onnxruntime", True),
]


@functools.cache
def webgpu_devices() -> list:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.set_default_logger_severity(4)
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()]


def on_onnxruntime(model, inputs: dict, *, webgpu: bool = False) -> dict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if webgpu:
        options.add_provider_for_devices(webgpu_devices(), {})
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([v.name for v in model.graph.output], session.run(None, inputs), strict=True))


def on_cuda(model, inputs: dict) -> dict:
    import onnx_stable

    providers = [("CUDAExecutionProvider", {"use_tf32": "0"})]
    session = onnx_stable.session(model, providers=providers, enable_fallback=0)
    return dict(zip([v.name for v in model.graph.output], session.run(None, inputs), strict=True))


def run_one_route() -> int:
    sys.path.insert(0, str(TOOLS))
    import elsewhere

    elsewhere.RUNTIMES["onnxruntime"] = on_onnxruntime
    elsewhere.RUNTIMES["cuda"] = on_cuda  # for cuda.md, as the table needs no GPU
    elsewhere.RUNTIMES["webgpu"] = functools.partial(on_onnxruntime, webgpu=True)
    return elsewhere.main()


def cell(via: str, mode: str, environment: dict[str, str]) -> str:
    command = [sys.executable, __file__, "--via", via, "--mode", mode, "--verbose"]
    printed = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if not printed.stdout:
        sys.exit(printed.stderr)
    print(printed.stdout, flush=True)
    counts = {word: int(n) for word, n in re.findall(r"(\w+) (\d+)", printed.stdout.split(":")[-1])}
    counts = {"right": counts.pop("fixed") + counts.pop("kept")} | counts
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count)


def row(via: str, title: str, release: str, has_functions: bool, **environment: str) -> str:
    custom = cell(via, "custom", environment) if has_functions else "Not for it"
    return f"| {title} | {release} | {cell(via, 'standard', environment)} | {custom} |\n"


def table(scratch: Path) -> str:
    rows = [row("onnxruntime", "onnxruntime, CPU", version("onnxruntime"), True)]
    for release, numpy in OLD_RUNTIMES.items():
        folder = scratch / release
        install = ["install", "--quiet", "--target", folder, f"onnxruntime=={release}", numpy]
        subprocess.run([sys.executable, "-m", "pip", *install, "ml_dtypes"], check=True)
        path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
        rows.append(row("onnxruntime", "onnxruntime, CPU", release, True, PYTHONPATH=path))
    driver = scratch / "vulkan"
    create = ["create", "-qy", "-p", driver, "-c", "conda-forge", "mesa-lavapipe"]
    subprocess.run(["micromamba", *create, "libvulkan-loader"], check=True)
    vulkan = {
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        "VK_ICD_FILENAMES": str(next(driver.glob("share/vulkan/icd.d/lvp*"))),
        "LD_LIBRARY_PATH": str(driver / "lib"),
    }
    for via, title, package, has_functions in ROUTES:
        environment = vulkan if via == "webgpu" else {}
        rows.append(row(via, title, version(package), has_functions, **environment))
    return HEADER + "".join(rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(run_one_route())
    with tempfile.TemporaryDirectory() as temporary:
        measured = table(Path(temporary))
    page = PAGE.read_text(encoding="utf-8")
    old_table = re.compile(re.escape(HEADER) + r"(\|.*\n)*")
    PAGE.write_text(old_table.sub(lambda _: measured, page), encoding="utf-8")
