"""Public models before and after the rewrite: `python examples/real_models.py [NAME...]`.

Needs torch, transformers and onnxscript, and downloads the models from huggingface.co.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import onnx_stable
from onnx_stable._graph.graph import Graph
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper

PASSAGES = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums.",
    "The recipe calls for two eggs and a cup of flour.",
    "Penguins cannot fly, but they swim very well.",
]


class WithHead(nn.Module):
    def __init__(self, body: nn.Module, head: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.body, self.head = body.eval(), head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        return self.head(self.body(input_ids=input_ids, attention_mask=attention_mask)[0])


def export(module: nn.Module, tokens: dict[str, Tensor], path: Path) -> dict[str, np.ndarray]:
    names = ["input_ids", "attention_mask"]
    arguments = tuple(tokens[name] for name in names)
    torch.onnx.export(
        module.eval(), arguments, path, input_names=names, verbose=False, external_data=False
    )
    return {name: tokens[name].numpy() for name in names}


def run(model: Path | bytes, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)


def is_clean(model: Path, feeds: dict[str, np.ndarray]) -> bool:
    report = onnx_stable.check(model, inputs=feeds)
    print(
        "  check finds:", "; ".join(f"{f.title}: {f.breaks}" for f in report.findings) or "nothing"
    )
    return report.passed


def compare(module: WithHead, tokens: dict[str, Tensor], true: list[Tensor], folder: Path) -> bool:
    """`true` is the head in float64, on the logits that PyTorch computes."""
    feeds = export(module, tokens, folder / "naive.onnx")
    result = onnx_stable.rewrite(folder / "naive.onnx")
    result.save(folder / "stable.onnx")
    print("  rules:", ", ".join(site.rule for site in result.sites))
    passed = is_clean(folder / "stable.onnx", feeds)
    outputs = zip(
        run(folder / "naive.onnx", feeds), run(folder / "stable.onnx", feeds), true, strict=True
    )
    for before, after, want in outputs:
        error = np.abs(after - want.numpy()) / (1 + np.abs(want.numpy()))
        print(
            f"  not finite: {(~np.isfinite(before)).sum():,} of {before.size:,} before, "
            f"{(~np.isfinite(after)).sum()} after; worst error after {error.max():.1e}"
        )
        # The two runtimes round the network's own float32 logits differently.
        passed &= not np.isfinite(before).all() and bool(error.max() < 1e-3)
    return passed


def embedder(folder: Path) -> bool:
    source = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    same = []
    for mode in ("standard", "custom"):
        onnx_stable.rewrite(source, mode=mode).save(folder / "same.onnx")
        same.append((folder / "same.onnx").read_bytes() == source.read_bytes())
    print("  the same bytes in both modes:", all(same))
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(PASSAGES, padding=True, return_tensors="np", return_token_type_ids=True)
    return all(same) and is_clean(source, dict(tokens))


def reranker(folder: Path) -> bool:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    queries = ["How many people live in Berlin?"] * len(PASSAGES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(queries, PASSAGES, padding=True, return_tensors="pt")
    body = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    class Typed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = body

        def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
            return self.body(**inputs, token_type_ids=tokens["token_type_ids"])

    module = WithHead(Typed(), lambda scores: (F.logsigmoid(scores - scores.T),))
    scores = body(**tokens).logits.double()
    return compare(module, tokens, [F.logsigmoid(scores - scores.T)], folder)


def language_model(folder: Path) -> bool:
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(PASSAGES[0], return_tensors="pt")
    body = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)

    def head(logits: Tensor) -> tuple[Tensor, Tensor]:
        p = (logits / 0.3).softmax(-1)
        return p.log(), -(p * p.log()).sum(-1)

    logs = (body(**tokens).logits.double() / 0.3).log_softmax(-1)
    return compare(WithHead(body, head), tokens, [logs, -(logs.exp() * logs).sum(-1)], folder)


def run_in_float16(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> tuple[np.ndarray, int]:
    """The output with every intermediate stored, as on a GPU, and how many of those overflowed."""
    overflows = []

    class Counting(Stepper):
        def apply(self, step, arguments):
            results = super().apply(step, arguments)
            before, after = (
                all(np.isfinite(each).all() for each in side if each is not None)
                for side in (arguments, results)
            )
            overflows.append(before and not after)
            return results

    return Counting(Graph(model), Runtime()).run(feeds)[0], sum(overflows)


def converted_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Every float32 tensor and Cast, with constants clamped to the range as converters do."""
    half = onnx.ModelProto()
    half.CopyFrom(model)
    attributes = [attribute for node in half.graph.node for attribute in node.attribute]
    for tensor in (*half.graph.initializer, *(each.t for each in attributes if each.HasField("t"))):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = np.clip(onnx.numpy_helper.to_array(tensor), -65504, 65504).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.FLOAT16
    for info in (*half.graph.value_info, *half.graph.output):
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return half


def float16_encoder(folder: Path) -> bool:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(PASSAGES, padding=True, return_tensors="pt")
    body = transformers.T5EncoderModel.from_pretrained(name)
    feeds = export(WithHead(body, lambda states: (states,)), tokens, folder / "t5.onnx")
    (true,) = run(folder / "t5.onnx", feeds)
    half = converted_to_float16(onnx.load(folder / "t5.onnx"))
    result = onnx_stable.rewrite(half)
    errors = []
    for label, model in (("before", half), ("after", result.model)):
        states, overflowed = run_in_float16(model, feeds)
        errors.append(np.linalg.norm(states - true) / np.linalg.norm(true))
        print(f"  {label}: {overflowed} nodes overflow; error against float32 {errors[-1]:.1e}")
    growth = result.model.ByteSize() / half.ByteSize() - 1
    result.save(folder / "half.onnx")
    passed = is_clean(folder / "half.onnx", feeds)
    print(f"  {len(result.sites)} sites; the file grows by {growth:.4%}")
    return bool(errors[1] < 0.01 < errors[0]) and growth < 0.01 and passed


EXAMPLES = {
    "embedder": embedder,
    "reranker": reranker,
    "language-model": language_model,
    "float16-encoder": float16_encoder,
}


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    failed = []
    for name in sys.argv[1:] or EXAMPLES:
        if name not in EXAMPLES:
            sys.exit(f"unknown example {name!r}; choose from {', '.join(EXAMPLES)}")
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if not EXAMPLES[name](Path(folder)):
                failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "all as expected")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
