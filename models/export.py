"""Exports the models in this folder: `python models/export.py`. Needs torch and onnxscript.

The weights are seeded and untrained. What matters is how PyTorch spells each function.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

FOLDER = Path(__file__).parent
Function = Callable[..., Tensor | tuple[Tensor, ...]]


class Wrapped(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.function(*inputs)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(8, 6)

    def forward(self, features: Tensor) -> Tensor:
        return (self.head(features) / 0.05).softmax(-1).log()


class Router(nn.Module):
    """Mixes four experts by their gates, which a low prior keeps nearly shut."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16))
        self.gate, self.experts = nn.Linear(16, 4), nn.Linear(16, 4)
        nn.init.constant_(self.gate.bias, -14)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.body(features)
        gates = self.gate(hidden).sigmoid()
        return (gates / gates.sum(-1, keepdim=True) * self.experts(hidden)).sum(-1)


def backward(function: Function, arity: int = 1) -> Function:
    """(x..., g) -> the gradients of function(x...) for the upstream gradient g."""

    def gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.func.vjp(function, *tensors[:arity])[1](tensors[arity]))

    return gradients


def second_order(function: Function) -> Function:
    """(x, g, v) -> the gradients, for x and g, of the backward pass's product with v."""
    return backward(lambda x, g: backward(function)(x, g)[0], arity=2)


def shifted_log_softmax(x: Tensor) -> Tensor:
    e = (x - x.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).log()


def export(name: str, module: nn.Module, inputs: dict[str, Tensor], *, dynamo: bool = True) -> None:
    arguments, names = tuple(inputs.values()), list(inputs)
    if dynamo:
        program = torch.onnx.export(module.eval(), arguments, input_names=names, verbose=False)
        model = program.model_proto
    else:
        buffer = io.BytesIO()
        batch = {each: {0: "batch"} for each in names}
        torch.onnx.export(
            module, arguments, buffer, input_names=names, dynamic_axes=batch, dynamo=False
        )
        model = onnx.load_from_string(buffer.getvalue())
    # The exporter records source paths of the machine that it ran on.
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
        part.ClearField("doc_string")
    model.ir_version = 9  # the last that onnxruntime 1.17 reads
    path = FOLDER / f"{name}.onnx"
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def export_traced(name: str, function: Function, **shapes: tuple[int, ...]) -> None:
    """The exporters cannot follow autograd, so the backward pass is traced into operators first."""
    inputs = {each: torch.randn(shape) for each, shape in shapes.items()}
    export(f"gradients/{name}", make_fx(function)(*inputs.values()), inputs)


def main() -> None:
    torch.manual_seed(0)
    pair = {"chosen": torch.randn(6), "rejected": torch.randn(6)}
    export("preference", Wrapped(lambda a, b: F.logsigmoid(a - b)), pair)
    export("classifier", Classifier(), {"features": torch.randn(2, 8)}, dynamo=False)
    mixture = Wrapped(lambda w, scores: (w.softmax(-1) * scores.exp()).sum(-1).log())
    export(
        "mixture",
        mixture,
        {"weights": torch.randn(2, 6), "scores": torch.randn(2, 6)},
        dynamo=False,
    )
    norm = Wrapped(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    export("rmsnorm_float16", norm, {"x": torch.randn(2, 8).half()}, dynamo=False)

    rows = (7, 6)
    naive: dict[str, Function] = {
        "log_sigmoid": lambda x: x.sigmoid().log(),
        "log_softmax": lambda x: x.softmax(-1).log(),
        "softplus": lambda x: (1 + x.exp()).log(),
        "sigmoid": torch.sigmoid,
        "softmax": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
        "shifted_log_softmax": shifted_log_softmax,
    }
    for name, function in naive.items():
        export_traced(name, backward(function), x=rows, g=rows)
    for name in ("log_sigmoid", "log_softmax"):
        export_traced(f"{name}_second_order", second_order(naive[name]), x=rows, g=rows, v=rows)
    export_traced("log_sum_exp", backward(lambda x: x.exp().sum(-1).log()), x=rows, g=rows[:1])
    product = backward(lambda a, b: (a.exp() @ b.exp()).log(), arity=2)
    export_traced("log_matmul_exp", product, a=rows, b=(6, 7), g=(7, 7))
    export("router", Router(), {"features": torch.randn(8, 8)})


if __name__ == "__main__":
    main()
