"""Builds stand-ins for the CUDA libraries that onnxruntime-gpu links to.

    python tests/cuda/stand_ins.py FOLDER

With FOLDER on LD_LIBRARY_PATH the real CUDA provider starts without a GPU. It computes nothing,
but it places each node as it would on one. Needs CUDA's headers, a C compiler and binutils.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

DRIVER = "libcuda.so.1"  # its symbols carry no version that would name it


def output_of(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def build(folder):
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    provider = package / "capi" / "libonnxruntime_providers_cuda.so"
    imports = output_of("nm", "--dynamic", "--undefined-only", provider)
    symbols = re.findall(r" U (_*cu\w+)(?:@(\S+))?$", imports, re.MULTILINE)
    folder.mkdir(parents=True, exist_ok=True)
    for library in re.findall(r"NEEDED.*\[(libcu.*)\]", output_of("readelf", "-d", provider)):
        names = [name for name, version in symbols if (version or DRIVER) == library]
        source, versions = folder / f"{library}.c", folder / f"{library}.map"
        source.write_text(
            "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
        )
        versions.write_text(f"{library} {{ global: *; }};")
        is_asked = library == DRIVER or library.startswith("libcudart")
        by_hand = [Path(__file__).with_name("stand_in.c")] * is_asked
        linking = ["-shared", "-cudart=none", f"-Xlinker=--version-script={versions}"]
        output_of("nvcc", "-Xcompiler=-fPIC", *linking, source, *by_hand, "-o", folder / library)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
