"""How quick is `diff`, and does it name the right node? Needs Linux, and polygraphy for two parts.

    python benchmarks/diff.py cost MODEL SAMPLE.npz      time and memory, beside Polygraphy's
    python benchmarks/diff.py planted MODEL SAMPLE.npz   a fault at each of 20 random nodes
    python benchmarks/diff.py hits CASES                 both tools, on cases with known culprits
    python benchmarks/diff.py growth                     a network, and one of ten times the depth

Polygraphy runs with every tensor marked as an output, and names the first that differs.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from processes import apart, with_children
from timing import print_table, processor

POLYGRAPHY = """
import sys, numpy as np
from diff import first_mismatch
sys.exit(bool(first_mismatch(sys.argv[1:3], sys.argv[3:5], dict(np.load(sys.argv[5])))))
"""
TRIES = 20


def first_mismatch(paths, runtimes, feeds):
    """By Polygraphy's own comparison, at 1e-4. It is given the values, as it lacks runtimes."""
    from polygraphy import constants
    from polygraphy.backend.onnx import ModifyOutputs, OnnxFromPath
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    results = []
    for path, runtime in zip(paths, runtimes, strict=True):
        marked = ModifyOutputs(OnnxFromPath(str(path)), outputs=constants.MARK_ALL)()
        names = [each.name for each in marked.graph.output]
        values = (
            np.asarray(x, order="C") for x in _kernel(runtime, marked.SerializeToString())(feeds)
        )
        results.append(IterationResult(dict(zip(names, values, strict=True))))
    np.seterr(all="ignore")
    agrees = SimpleCompareFunc(rtol=1e-4, atol=1e-4, find_output_func=_namesake)(*results)
    order = (name for node in onnx.load(paths[0]).graph.node for name in node.output)
    return next((name for name in order if name in agrees and not agrees[name]), None)


def _namesake(name, index, others):
    return [name] if name in others else []


def _kernel(runtime, model):
    from onnx_stable._run import serving

    if runtime in serving.OTHERS:
        return serving.OTHERS[runtime](model)
    return serving.onnxruntime_kernel("cpu", model, runtime == "cpu", "", 0)


def with_fault(model, at, renamed):
    """The node's result is 30% too large in every second element."""
    faulty = onnx.ModelProto.FromString(model.SerializeToString())
    graph, name = faulty.graph, model.graph.node[at].output[0]
    graph.node[at].output[0] = "sound"
    stripes = numpy_helper.from_array(np.float32([1.3, 1]), "stripes")
    planted = [
        helper.make_node("Size", ["sound"], ["size"]),
        helper.make_node("Range", ["none", "size", "one"], ["places"]),
        helper.make_node("Mod", ["places", "two"], ["parity"]),
        helper.make_node("Gather", ["stripes", "parity"], ["flat"]),
        helper.make_node("Shape", ["sound"], ["sizes"]),
        helper.make_node("Reshape", ["flat", "sizes"], ["factors"]),
        helper.make_node("Mul", ["sound", "factors"], [name]),
    ]
    numbers = enumerate(("none", "one", "two"))
    graph.initializer.extend(
        [stripes, *(numpy_helper.from_array(np.int64(n), k) for n, k in numbers)]
    )
    for offset, node in enumerate(planted, at + 1):
        graph.node.insert(offset, node)
    kept = {each.name for each in (*graph.input, *graph.output, *graph.initializer)} | {""}
    fresh = {}
    for node in graph.node if renamed else ():
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [n if n in kept else fresh.setdefault(n, f"t{len(fresh)}") for n in names]
    del graph.value_info[:]
    return faulty


def _floating_nodes(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    floats = {each.name for each in graph.value_info if each.type.tensor_type.elem_type == 1}
    return [
        at for at, n in enumerate(graph.node) if n.output[0] in floats and n.op_type != "Constant"
    ]


def planted(path, sample):
    """A fault that leaves the outputs within the limit is drawn again."""
    import onnx_stable

    model, found = onnx.load(path), []
    for at in np.random.default_rng(0).permutation(_floating_nodes(model)):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(with_fault(model, at, len(found) % 2), other := Path(folder, "other.onnx"))
            result = onnx_stable.diff(path, other, sample)
        if not result.passed:
            name, first = model.graph.node[at].output[0], result.departures[0]
            found.append(name in first.values)
            print(f"{'hit ' if found[-1] else 'MISS'} {name}, among {len(first.nodes)}", flush=True)
        if len(found) == TRIES:
            break
    print(f"the first departure holds the node in {sum(found)} of {len(found)}")


def _save_faulty(path, target):
    model = onnx.load(path)
    products = [at for at in _floating_nodes(model) if model.graph.node[at].op_type == "MatMul"]
    onnx.save(with_fault(model, products[len(products) // 2], False), target)


def cost(path, sample):
    def rows(other):
        ours = [sys.executable, "-m", "onnx_stable", "diff", path, "--inputs", sample]
        theirs = [
            "env",
            f"PYTHONPATH={Path(__file__).parent}",
            sys.executable,
            "-c",
            POLYGRAPHY,
            path,
        ]
        pairs = {
            "cpu against cpu-unoptimized": (
                [*ours, "--against", "cpu-unoptimized"],
                [*theirs, path, "cpu", "cpu-unoptimized", sample],
            ),
            "against a file with a fault": ([*ours, other], [*theirs, other, "cpu", "cpu", sample]),
        }
        for name, commands in pairs.items():
            runs = np.array([[with_children(each)[2:] for each in commands] for _ in range(5)])
            (seconds, peak), (their_seconds, their_peak) = runs.min(0)
            yield [
                name,
                f"{seconds:.1f} s, {peak / 2**20:.0f} MiB",
                f"{their_seconds:.1f} s, {their_peak / 2**20:.0f} MiB",
                f"{seconds / their_seconds:.2f}x, {peak / their_peak:.2f}x",
            ]

    with tempfile.TemporaryDirectory() as folder:
        apart(_save_faulty, path, other := Path(folder, "other.onnx"))
        print(f"{path} on {processor()}, the best of 5")
        print_table(["Runs", "`diff`", "Polygraphy", "Time, memory"], rows(other))


def hits(cases):
    import onnx_stable

    def rows():
        for case in sorted(Path(cases).iterdir()):
            spec, sample = json.loads((case / "case.json").read_text()), case / "inputs.npz"
            model, other = case / "model.onnx", next(case.glob("other.onnx"), None)
            result = onnx_stable.diff(model, other, sample, on=spec["a"], against=spec["b"])
            try:
                paths = model, other or model
                theirs = [first_mismatch(paths, (spec["a"], spec["b"]), dict(np.load(sample)))]
            except Exception:  # a runtime may refuse a model with every tensor marked
                theirs = ["refused"]
            ours = result.departures[0].values if result.departures else [None]
            marks = [not {*each}.isdisjoint(spec["culprits"] or [None]) for each in (ours, theirs)]
            totals[:] += marks
            yield [case.name, *("right" if each else "wrong" for each in marks)]
        yield ["all", *map(str, totals)]

    totals = np.zeros(2, int)
    print_table(["Case", "`diff`", "Polygraphy"], rows())


def growth():
    import onnx_stable

    def seconds(layers):
        random, nodes, weights = np.random.default_rng(0), [], []
        for at in range(layers):
            matrix = random.normal(0, 1 / 16 / layers**0.5, (256, 256)).astype(np.float32)
            weights.append(numpy_helper.from_array(matrix, f"w{at}"))
            nodes.append(helper.make_node("Tanh", [f"x{at}"], [f"t{at}"]))
            nodes.append(helper.make_node("MatMul", [f"t{at}", f"w{at}"], [f"p{at}"]))
            nodes.append(helper.make_node("Add", [f"x{at}", f"p{at}"], [f"x{at + 1}"]))
        ends = ([helper.make_tensor_value_info(f"x{at}", 1, (64, 256))] for at in (0, layers))
        graph, opsets = (
            helper.make_graph(nodes, "deep", *ends, weights),
            [helper.make_opsetid("", 18)],
        )
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        feeds = {"x0": random.normal(size=(64, 256)).astype(np.float32)}
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "a.onnx"), Path(folder, "b.onnx")
            onnx.save(model, paths[0])
            onnx.save(with_fault(model, layers // 2 * 3 + 1, True), paths[1])
            began = time.perf_counter()
            first = onnx_stable.diff(*paths, feeds).departures[0]
            assert f"p{layers // 2}" in first.values, first
            return time.perf_counter() - began

    _, small, large = map(seconds, (4, 40, 400))
    print(f"40 layers {small:.1f} s, 400 layers {large:.1f} s: {large / small:.1f}x")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (cost, planted, hits, growth)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
