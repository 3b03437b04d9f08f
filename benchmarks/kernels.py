"""The custom ops on the CPU against the naive graph, onnxruntime's own operator and PyTorch.

    python benchmarks/kernels.py [--rounds N] [--beside LIBRARY] [PART...]

Needs PyTorch. float32, N(0, 9) inputs, and one thread outside `threads`. Every contender writes
into a buffer that already exists, where it can. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import torch
from timing import print_table, processor, time_in_turn

import onnx_stable
from onnx_stable._native import build_info

MILLION = (1 << 20,)
ROW_SHAPES = [(4096, 256), (32, 50257), (100000, 10), (8, 21, 128, 128)]
LONG_ROWS = [(4096, 256), (1000, 1000), (256, 4096), (32, 50257), (8, 128256), (64, 262144)]
LONG_ROWS += [(16, 1000), (1, 50257), (1, 128256)]  # where the cost of a call counts
aten = torch.ops.aten
Rows = Iterator[list[str]]


class Graph:
    """A few nodes in ONNX's text syntax, from inputs a, b and c to the output y, ready to run."""

    def __init__(
        self, nodes: str, *inputs: np.ndarray, threads: int = 1, library: str = ""
    ) -> None:
        feeds = dict(zip("abc", inputs, strict=False))
        declared = ", ".join(f"float{list(x.shape)} {name}" for name, x in feeds.items())
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17, "onnx_stable": 1]>'
            f"benchmark ({declared}) => (float[] y) {{ {nodes} }}"
        )
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.register_custom_ops_library(library or str(onnx_stable.library_path()))
        self._session = ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self.output = aligned(self._session.run(None, feeds)[0])
        self._binding = self._session.io_binding()
        for name, x in feeds.items():
            self._binding.bind_cpu_input(name, x)
        self._binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(self.output))

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)


def aligned(x: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as tensors inside onnxruntime and PyTorch do."""
    return torch.from_numpy(x).clone().numpy()


def draw(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return aligned(np.random.default_rng(seed).normal(0, 3, shape).astype(np.float32))


def copy_of(x: np.ndarray) -> Callable[[], object]:
    return partial(np.copyto, aligned(x), x)


def worst_ulp(got: np.ndarray, truth: torch.Tensor) -> float:
    exact = truth.numpy().reshape(got.shape)
    return float(np.max(np.abs(got - exact) / np.spacing(np.abs(exact).astype(np.float32))))


def true_log_softmax(x: torch.Tensor) -> torch.Tensor:
    """In float64, with log1p, because float64's own log_softmax loses a confident winner too."""
    peak, index = x.double().max(1, keepdim=True)
    return (x - peak) - (x - peak).exp().scatter(1, index, 0).sum(1, keepdim=True).log1p()


def label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


class Benchmark:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.targets: list[tuple[str, float, bool]] = []

    def nanoseconds(self, elements: int, **contenders: Callable[[], object]) -> dict[str, float]:
        best = time_in_turn(contenders, rounds=self.rounds, clock=time.thread_time)
        return {name: seconds * 1e9 / elements for name, seconds in best.items()}

    def at_least(self, what: str, value: float, bound: float) -> None:
        self.targets.append((f"{what}, at least {bound}", value, value >= bound))

    def at_most(self, what: str, value: float, bound: float) -> None:
        self.targets.append((f"{what}, at most {bound}", value, value <= bound))

    def elementwise(self) -> Rows:
        yield ["1M elements, ns each", "Custom", "Naive graph", "PyTorch", "Copy", "Custom, ULP"]
        one = "one = Constant<value = float {1}>()"
        x, other = draw(MILLION), draw(MILLION, 1)
        out, spare = torch.empty(MILLION), torch.empty(MILLION)
        cases = {
            "LogSigmoid": ("s = Sigmoid(a) y = Log(s)", [x], torch.nn.functional.logsigmoid),
            "Softplus": (f"{one} e = Exp(a) s = Add(e, one) y = Log(s)", [x], aten.softplus),
            "Log1p": (f"{one} s = Add(a, one) y = Log(s)", [aligned(abs(x))], torch.log1p),
            "Expm1": (f"{one} e = Exp(a) y = Sub(e, one)", [x], torch.expm1),
            "Erfc": (f"{one} e = Erf(a) y = Sub(one, e)", [x], torch.erfc),
            "Erfcx": (
                f"{one} e = Erf(a) c = Sub(one, e) s = Mul(a, a) g = Exp(s) y = Mul(g, c)",
                [aligned(x.clip(-9))],
                torch.special.erfcx,
            ),
            "LogNdtr": (
                f"{one} two = Add(one, one) root = Sqrt(two) z = Div(a, root) e = Erf(z) "
                "s = Add(e, one) p = Div(s, two) y = Log(p)",
                [x],
                torch.special.log_ndtr,
            ),
            "LogAddExp": (
                "e = Exp(a) f = Exp(b) s = Add(e, f) y = Log(s)",
                [x, other],
                torch.logaddexp,
            ),
        }
        for op, (naive, inputs, function) in cases.items():
            tensors = [torch.from_numpy(x) for x in inputs]
            custom = Graph(f"y = onnx_stable.{op}({', '.join('ab'[: len(inputs)])})", *inputs)
            peer = partial(function, *tensors, out=out)
            if op == "LogSigmoid":
                peer = partial(aten.log_sigmoid_forward.output, *tensors, output=out, buffer=spare)
            ns = self.nanoseconds(
                x.size, custom=custom, naive=Graph(naive, *inputs), torch=peer, copy=copy_of(x)
            )
            ulp = worst_ulp(custom.output, function(*(t.double() for t in tensors)))
            # LogAddExp crosses zero, where an error in ULP says nothing.
            yield [op, *(f"{t:.2f}" for t in ns.values()), f"{ulp:.1f}" if len(inputs) == 1 else ""]
            if op in ("Erfc", "Erfcx", "LogNdtr"):
                self.at_least(f"{op} against PyTorch", ns["torch"] / ns["custom"], 2)
            if op == "LogSigmoid":
                self.at_most("LogSigmoid, ULP", ulp, 2)
                self.at_least("LogSigmoid against the naive graph", ns["naive"] / ns["custom"], 2.5)
                self.at_least("LogSigmoid against PyTorch", ns["torch"] / ns["custom"], 3)

    def rows(self) -> Rows:
        yield [
            *("Axis 1, ns per element", "Custom", "onnxruntime", "PyTorch", "Copy"),
            *("Against the faster", "ULP: custom, onnxruntime, PyTorch"),
        ]
        for op, attribute, own, function in [
            ("LogSoftmax", "<axis = 1>", "LogSoftmax", torch.log_softmax),
            ("LogSumExp", "<axes = [1]>", "ReduceLogSumExp", torch.logsumexp),
        ]:
            speedups = []
            for shape in ROW_SHAPES:
                x = draw(shape)
                tensor = torch.from_numpy(x)
                out = function(tensor, 1)
                custom = Graph(f"y = onnx_stable.{op}{attribute}(a)", x)
                runtime = Graph(f"y = {own}{attribute}(a)", x)
                peer = partial(function, tensor, 1, out=out)
                ns = self.nanoseconds(
                    x.size, custom=custom, runtime=runtime, torch=peer, copy=copy_of(x)
                )
                speedups.append(min(ns["runtime"], ns["torch"]) / ns["custom"])
                ulps = []
                if op == "LogSoftmax":
                    truth = true_log_softmax(tensor)
                    ulps = [
                        worst_ulp(y, truth) for y in (custom.output, runtime.output, out.numpy())
                    ]
                    self.at_most(f"LogSoftmax on {label(shape)}, ULP", ulps[0], 16)
                yield [
                    f"{op} {label(shape)}",
                    *(f"{t:.2f}" for t in ns.values()),
                    f"{speedups[-1]:.1f}x",
                    ", ".join(f"{ulp:.0f}" for ulp in ulps),
                ]
            self.at_least(f"{op}, geometric mean", statistics.geometric_mean(speedups), 2)
            self.at_least(f"{op}, worst shape", min(speedups), 0.9)

    def long_rows(self) -> Rows:
        yield ["LogSoftmax, ns per element", "Custom", "onnxruntime", "Copy", "Against onnxruntime"]
        for shape in LONG_ROWS:
            x = draw(shape)
            custom, own = (Graph(f"y = {d}LogSoftmax(a)", x) for d in ("onnx_stable.", ""))
            ns = self.nanoseconds(x.size, custom=custom, own=own, copy=copy_of(x))
            speedup = ns["own"] / ns["custom"]
            yield [label(shape), *(f"{t:.2f}" for t in ns.values()), f"{speedup:.2f}x"]
            self.at_least(f"LogSoftmax on {label(shape)} against onnxruntime", speedup, 1.2)

    def product(self) -> Rows:
        yield ["LogMatMulExp 8 x 256 x 256, ms", "Custom", "Naive graph", "MatMul alone"]
        a, b = draw((8, 256, 256)), draw((8, 256, 256), 1)
        ramp = np.linspace(-300, 300, 256, dtype=np.float32)
        naive = "e = Exp(a) f = Exp(b) s = MatMul(e, f) y = Log(s)"
        for name, inputs in [
            ("N(0, 9)", (a, b)),
            ("Every entry recomputed", (aligned(a + ramp), aligned(b - ramp[:, None]))),
        ]:
            ms = self.nanoseconds(
                10**6,
                custom=Graph("y = onnx_stable.LogMatMulExp(a, b)", *inputs),
                naive=Graph(naive, a, b),  # on the second inputs it only overflows
                matmul=Graph("y = MatMul(a, b)", a, b),
            )
            yield [name, *(f"{t:.2f}" for t in ms.values())]
            if inputs[0] is a:
                self.at_most("LogMatMulExp over the naive graph", ms["custom"] / ms["naive"], 1.5)

    def sigmoids(self) -> Rows:
        """PyTorch's backward kernels read an exponential that its forward pass saved."""
        yield [
            *("ns per element", "Forward", "Backward", "Both"),
            *("PyTorch: forward", "Backward", "Both", "Against PyTorch"),
        ]
        g, x = torch.from_numpy(draw(MILLION, 1)), torch.from_numpy(draw(MILLION))
        y, saved, out = (torch.empty(MILLION) for _ in range(3))
        peers = {
            "onnx_stable.LogSigmoid": (
                partial(aten.log_sigmoid_forward.output, x, output=y, buffer=saved),
                partial(aten.log_sigmoid_backward.grad_input, g, x, saved, grad_input=out),
            ),
            "Sigmoid": (  # a rewrite keeps onnxruntime's own
                partial(torch.sigmoid, x, out=y),
                partial(aten.sigmoid_backward.grad_input, g, y, grad_input=out),
            ),
        }
        for forward, theirs in peers.items():
            name = forward.removeprefix("onnx_stable.")
            backward = Graph(f"y = onnx_stable.{name}Grad(a, b)", g.numpy(), x.numpy())
            calls = {}
            for who, pair in [
                ("our", (Graph(f"y = {forward}(a)", x.numpy()), backward)),
                ("its", theirs),
            ]:
                calls |= {f"{who} forward": pair[0], f"{who} backward": pair[1]}
                calls[who] = lambda pair=pair: [call() for call in pair]
            ns = self.nanoseconds(x.numel(), **calls)
            np.testing.assert_allclose(backward.output, out.numpy(), rtol=1e-3, atol=1e-4)
            speedup = ns["its"] / ns["our"]
            yield [name, *(f"{t:.2f}" for t in ns.values()), f"{speedup:.1f}x"]
            self.at_least(f"{name}, forward and backward, against PyTorch", speedup, 1)

    def gradients(self) -> Rows:
        yield ["Backward, ns per element", "Custom", "PyTorch", "Copy", "Against PyTorch"]
        for op, shape in itertools.product(("LogSoftmaxGrad", "SoftmaxGrad"), ROW_SHAPES):
            g, x = torch.from_numpy(draw(shape, 1)), torch.from_numpy(draw(shape))
            out = torch.empty(shape)
            if op == "LogSoftmaxGrad":
                x = x.log_softmax(1)
                peer = partial(aten._log_softmax_backward_data.out, g, x, 1, x.dtype, out=out)
            else:
                x = x.softmax(1)
                kernel = aten._softmax_backward_data.out
                peer = partial(kernel, g, x, 1, x.dtype, grad_input=out)
            custom = Graph(f"y = onnx_stable.{op}<axis = 1>(a, b)", g.numpy(), x.numpy())
            ns = self.nanoseconds(x.numel(), custom=custom, torch=peer, copy=copy_of(x.numpy()))
            np.testing.assert_allclose(custom.output, out.numpy(), rtol=1e-3, atol=1e-4)
            name, speedup = f"{op} {label(shape)}", ns["torch"] / ns["custom"]
            yield [name, *(f"{t:.2f}" for t in ns.values()), f"{speedup:.1f}x"]
            self.at_least(f"{name} against PyTorch", speedup, 1)

    def beside(self, library: str) -> Rows:
        """The ops of the first release."""
        yield ["ns per element", "This build", "The other", "Ratio"]
        cases = [(op, "", [MILLION]) for op in ("LogSigmoid", "Softplus", "Log1p", "Expm1")]
        cases += [(op, "", [MILLION] * 2) for op in ("LogAddExp", "LogSigmoidGrad", "SigmoidGrad")]
        cases += [
            ("LogMatMulExp", "", [(8, 256, 256)] * 2),
            ("LogMatMulExpGrad", "", [(256, 256)] * 3),
        ]
        for shape in ROW_SHAPES:
            cases += [("LogSoftmax", "<axis = 1>", [shape]), ("LogSumExp", "<axes = [1]>", [shape])]
            cases += [("WeightedLogSumExp", "<axes = [1]>", [shape] * 2)]
            cases += [(op, "<axis = 1>", [shape] * 2) for op in ("SoftmaxGrad", "LogSoftmaxGrad")]
        for op, attribute, shapes in cases:
            inputs = [draw(shape, seed) for seed, shape in enumerate(shapes)]
            node = f"y = onnx_stable.{op}{attribute}({', '.join('abc'[: len(inputs)])})"
            new, old = Graph(node, *inputs), Graph(node, *inputs, library=library)
            ns = self.nanoseconds(inputs[0].size, new=new, old=old)
            name, ratio = f"{op} {label(shapes[0])}", ns["new"] / ns["old"]
            yield [name, *(f"{t:.2f}" for t in ns.values()), f"{ratio:.2f}"]

    def threads(self) -> Rows:
        yield ["Threads, ms", "One", "Two", "Speed-up", "Same bits"]
        for op, attribute, shapes in [
            ("LogSigmoid", "", [(1 << 22,)]),
            ("LogSoftmax", "<axis = 1>", [(16384, 256)]),
            ("LogSoftmax", "<axis = 1>", [(8, 21, 128, 128)]),
            ("LogSumExp", "", [(1 << 22,)]),
            ("LogMatMulExp", "", [(8, 256, 256)] * 2),
        ]:
            inputs = [draw(shape, seed) for seed, shape in enumerate(shapes)]
            node = f"y = onnx_stable.{op}{attribute}({', '.join('ab'[: len(inputs)])})"
            one, two = Graph(node, *inputs), Graph(node, *inputs, threads=2)
            best = time_in_turn({"one": one, "two": two}, rounds=5 * self.rounds)
            ms = {name: seconds * 1000 for name, seconds in best.items()}
            name, speedup = f"{op} {label(shapes[0])}", ms["one"] / ms["two"]
            same = one.output.tobytes() == two.output.tobytes()
            times = [f"{t:.2f}" for t in ms.values()]
            yield [name, *times, f"{speedup:.2f}x", "yes" if same else "no"]
            self.at_least(f"{name} on two threads", speedup if same else 0, 1.6)


def main() -> int:
    parts = ["elementwise", "rows", "long_rows", "product", "sigmoids", "gradients", "threads"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--beside", metavar="LIBRARY", help="another build, to time in turn")
    args = parser.parse_args()
    if not set(args.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    torch.set_num_threads(1)
    built = build_info()
    print(
        f"{processor()}, {built.get('instruction_set')}, {built.get('compiler')}, "
        f"onnxruntime {ort.__version__}, PyTorch {torch.__version__}"
    )
    benchmark = Benchmark(args.rounds)
    for part in args.parts:
        rows = getattr(benchmark, part)()
        print_table(next(rows), rows)
    if args.beside:
        rows = benchmark.beside(args.beside)
        print_table(next(rows), rows)
    print()
    for what, value, met in benchmark.targets:
        print(f"{'met' if met else 'MISSED':7}{what}: {value:.2f}")
    return 0 if all(met for *_, met in benchmark.targets) else 1


if __name__ == "__main__":
    sys.exit(main())
