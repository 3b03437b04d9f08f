"""How fast does a decoder generate after `half --io`, beside a plain conversion?

    python benchmarks/decoder.py FOLDER

Needs onnxruntime-genai. FOLDER is a float32 model from its builder, such as that of

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -p fp32 -e cpu -o FOLDER
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai as genai
from onnxruntime.transformers.float16 import convert_float_to_float16
from timing import print_table, processor

import onnx_stable

SAMPLES = ["The capital of France is", "def add(a, b):\n    return", "Once upon a time there was"]
PROMPT = "The history of the bicycle begins in the early nineteenth century, when " * 12
TOKENS, ROUNDS = 48, 3


def generated(model, prompt):
    """The greedy tokens, and how many came in a second."""
    settings = genai.GeneratorParams(model)
    length = len(prompt) + TOKENS
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    began = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    return list(generator.get_sequence(0)), TOKENS / (time.perf_counter() - began)


def main(source):
    tokenizer, path = genai.Tokenizer(genai.Model(source)), Path(source, "model.onnx")
    samples = [{"input_ids": np.array([tokenizer.encode(text)], np.int64)} for text in SAMPLES]

    def plain(target):
        converted = convert_float_to_float16(onnx.load(path), keep_io_types=["logits"])
        onnx.save(converted, target)

    def ours(target):
        result = onnx_stable.half(path, samples, io=["past*", "present*"])
        print(f"error {result.error:.1e}, {result.weight_share:.2%} float16, {result.casts} Casts")
        result.save(target)

    with tempfile.TemporaryDirectory() as scratch:
        models = {"float32": genai.Model(source)}
        for name, convert in {"plain": plain, "`half --io`": ours}.items():
            folder = Path(scratch, convert.__name__)
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.onnx*"))
            convert(folder / "model.onnx")
            models[name] = genai.Model(str(folder))
        prompt = tokenizer.encode(PROMPT)
        runs = [{name: generated(m, prompt) for name, m in models.items()} for _ in range(ROUNDS)]
    speeds = {name: max(run[name][1] for run in runs) for name in models}
    print(f"{source} on {processor()}, after {len(prompt)} tokens, the best of {ROUNDS}")
    print_table(
        ["Model", "Tokens a second", "Over plain", "float32's tokens"],
        (
            [name, f"{speed:.1f}", f"{speed / speeds['plain']:.2f}x", str(same)]
            for name, speed in speeds.items()
            for same in [runs[0][name][0] == runs[0]["float32"][0]]
        ),
    )


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
