"""`diff`: the place, the cause and the side at fault. No test needs a runtime to be wrong."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from files.samples import assert_one_error, command
from half.networks import WIDTH, network, plainly_converted, rows, weight, with_weights
from rules.sketch import op, parsed

import onnx_stable
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import PACKAGES

LARGE = {"x": np.linspace(1e6, 2e6, 8, dtype=np.float32)}
ROOTS = """one = Constant<value = float {1}>() s = Add(x, one) a = Sqrt(s) b = Sqrt(x)
           d = Sub(a, b) y = Tanh(d)"""


def cancelling():
    return parsed(f"g (float[8] x) => (float[8] y) {{ {ROOTS} }}")


def true_roots(x):
    x = x.astype(np.float64)
    return np.tanh(1 / (np.sqrt(x + 1) + np.sqrt(x)))


def layers(change=lambda at, h: h, depth=6, gain=1.0):
    def function(x):
        for at in range(depth):
            x = x + change(at, op.Tanh(x) @ weight(at, gain))
        return x

    model = network(function)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    return model


def product(model, at):
    return [node.output[0] for node in model.graph.node if node.op_type == "MatMul"][at]


def renamed(model):
    kept = {each.name for each in (*model.graph.input, *model.graph.output)}
    kept |= {each.name for each in model.graph.initializer}
    for node in model.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"other/{name[::-1]}" for name in names]
    del model.graph.value_info[:]
    return model


@pytest.mark.parametrize("against", ["exact", "cpu-unoptimized", "reference"])
def test_a_healthy_network_agrees(against):
    result = onnx_stable.diff(layers(), inputs=rows(1), against=against)
    assert result.passed and not result.departures


def test_a_cancellation_is_located_and_measured():
    result = onnx_stable.diff(cancelling(), inputs=LARGE)
    (first,), worst = result.departures, result.worst
    assert not result.passed
    assert (first.cause, first.wrong) == ("cancellation", "on")
    assert "d" in first.values and "y" not in first.values
    assert worst.want == pytest.approx(true_roots(LARGE["x"])[worst.at], rel=1e-8)
    assert result.error == pytest.approx(abs(worst.got / worst.want - 1))


def test_two_runtimes_that_share_a_fault_agree():
    assert onnx_stable.diff(cancelling(), inputs=LARGE, against="cpu-unoptimized").passed


def test_a_badly_conditioned_point_is_no_departure():
    model = parsed("""g (float[1] x, float[1] z) => (float[1] y) {
        a = Mul(x, x) b = Mul(z, z) y = Sub(a, b) }""")
    near = {"x": np.float32([1000.0001]), "z": np.float32([1000.0002])}
    assert onnx_stable.diff(model, inputs=near).passed


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize(("depth", "gain", "place"), [(6, 1, 0), (6, 1, 3), (60, 0.05, 30)])
def test_a_changed_node_of_a_second_file_is_named(depth, gain, place, is_renamed):
    stripes = np.resize(np.float32([1.3, 1]), WIDTH)
    model = layers(depth=depth, gain=gain)
    other = layers(lambda at, h: h * stripes if at == place else h, depth, gain)
    first = onnx_stable.diff(model, renamed(other) if is_renamed else other, rows(1)).departures[0]
    assert (first.cause, first.wrong) == ("changed graph", "against")
    made = product(model, place)
    reader = next(node.output[0] for node in model.graph.node if made in node.input)
    assert made in first.values and {*first.values} <= {made, reader}


def test_departures_are_ordered_by_their_effect():
    factors = {1: 1.01, 4: 1.5}
    model, other = layers(), layers(lambda at, h: h * factors[at] if at in factors else h)
    result = onnx_stable.diff(model, other, rows(1))
    names = [node.output[0] for node in model.graph.node]
    assert [names.index(each.values[-1]) // 3 for each in result.departures] == [4, 1]


def test_float16_rounding_is_no_departure_and_the_first_overflow_is():
    sound = layers()
    assert onnx_stable.diff(plainly_converted(sound), sound, rows(1)).passed
    large = network(lambda x: ((x @ weight(0, 300)) @ weight(1, 300)) @ weight(2, 1e-4))
    first = onnx_stable.diff(plainly_converted(large), large, rows(1)).departures[0]
    assert (first.cause, first.wrong, first.values[0]) == ("overflow", "on", product(large, 1))


def test_a_shared_scale_that_wipes_out_a_tensor_is_the_one_departure():
    def model(step):
        grid = "q = QuantizeLinear(c, step, zero) r = DequantizeLinear(q, step, zero)"
        return with_weights(
            f"""g (float[n, {WIDTH}] x) => (float[{2 * WIDTH}, n] y) {{
            h = MatMul(x, w) boxes = Mul(h, far) scores = Tanh(h)
            c = Concat<axis = 1>(boxes, scores) {grid if step else "r = Identity(c)"}
            n = Neg(r) y = Transpose(n) }}""",
            **{"w": weight(0), "far": far, "step": np.float32(step), "zero": np.int8(0)},
        )

    far = np.float32(1)
    assert onnx_stable.diff(model(0), model(4 / 127), rows(1)).passed
    far = np.float32(300)
    (departure,) = onnx_stable.diff(model(0), model(1200 / 127), rows(1)).departures
    assert departure.cause == "quantisation" and "c" in departure.values


def test_a_fault_that_needs_its_context_is_a_fusion(monkeypatch):
    """The stand-in for an optimiser is wrong only if it has both of two nodes."""
    model = layers()
    names = [node.output[0] for node in model.graph.node]
    pair = {product(model, 2), names[names.index(product(model, 2)) + 1]}
    evaluate, outputs = Run.evaluate, Run.outputs

    def fused(run, region, given, wanted):
        is_fused = run.runtime.optimize and not run.is_stepped
        is_wrong = is_fused and pair <= {value.name for value in region.values}
        return [
            x * np.float32(1.1 if is_wrong else 1) for x in evaluate(run, region, given, wanted)
        ]

    def whole(run, feeds):
        return [x * np.float32(1.1 if run.runtime.optimize else 1) for x in outputs(run, feeds)]

    monkeypatch.setattr(Run, "evaluate", fused)
    monkeypatch.setattr(Run, "outputs", whole)
    (departure,) = onnx_stable.diff(model, inputs=rows(1), against="cpu-unoptimized").departures
    assert ({*departure.values}, departure.cause, departure.wrong) == (pair, "fusion", "on")


def test_a_refusal_is_narrowed_to_the_node():
    model = parsed("g (double[8] x) => (double[8] y) { a = Neg(x) b = Asinh(a) y = Abs(b) }")
    result = onnx_stable.diff(model, inputs={"x": np.linspace(0, 1, 8)})
    assert not result.passed
    assert [(each.cause, each.values) for each in result.departures] == [("refusal", ("b",))]


@pytest.mark.parametrize(
    "text",
    [
        f"""g (float[8] x) => (float[8] z) {{ yes = Constant<value = bool {{1}}>() z = If(yes) <
            then_branch = t () => (float[8] y) {{ {ROOTS} }},
            else_branch = e () => (float[8] n) {{ n = Neg(x) }}> }}""",
        f"""g (float[8] x) => (float[8] z) {{ m = Abs(x) z = local.Roots(m) }}
            <domain: "local", opset_import: ["": 18]> Roots (x) => (y) {{ {ROOTS} }}""",
    ],
    ids=["subgraph", "function"],
)
def test_a_fault_inside_a_body_is_found_there(text):
    first = onnx_stable.diff(parsed(text, domains=', "local": 1'), inputs=LARGE).departures[0]
    assert first.cause == "cancellation"
    assert {"Sqrt", "Sub", "Add"} & {node.op for node in first.region}


def test_external_data_and_generated_inputs(tmp_path):
    paths = tmp_path / "a.onnx", tmp_path / "b.onnx"
    for model, path in zip((layers(), layers(lambda at, h: -h if at else h)), paths, strict=True):
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    result = onnx_stable.diff(*paths)
    assert result.departures and result.samples == 0
    assert any("generated" in note for note in result.notes)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = cancelling()
    model.graph.node[4].name = "<script>alert(1)</script>"
    onnx.save(model, "m.onnx")
    np.savez("x.npz", **LARGE)
    return tmp_path


def test_the_command_with_json_and_a_page(folder):
    run = command("diff", "m.onnx", "--inputs", "x.npz", "--json", "--report", "page.html")
    document, page = json.loads(run.out), Path("page.html").read_text()
    assert (run.status, document["command"], document["passed"]) == (1, "diff", False)
    assert "d" in document["departures"][0]["values"]
    assert document["departures"][0]["inputs"] == {"x": LARGE["x"].tolist()}
    assert "<script" not in page and "&lt;script&gt;" in page
    assert re.search("<svg|<img", page)
    assert command("diff", "m.onnx", "--inputs", "x.npz", "m.onnx").status == 0


def test_a_saved_case_fails_without_onnx_stable(folder):
    assert command("diff", "m.onnx", "--inputs", "x.npz", "--save-case", "case").status == 1
    script = Path("case/reproduce.py")
    assert "onnx_stable" not in script.read_text()
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert ran.returncode == 1 and "should be" in ran.stderr
    assert len(onnx.load("case/model.onnx").graph.node) < 6
    assert "onnxruntime" in Path("case/report.txt").read_text()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--on", "tensorrt"], "unknown runtime"),
        (["--against", "cpu"], "both cpu"),
        (["--max-error", "0"], "positive"),
        (["--save-case", "."], "new or empty"),
        (["--inputs", "x.npz", "--report", "x.npz"], "would overwrite"),
        (["inputs.onnx"], "inputs do not match"),
        (["outputs.onnx"], "no output in common"),
        (["--on", "tract"], "pip install tract"),
    ],
)
def test_bad_usage_gets_one_line(folder, monkeypatch, options, phrase):
    monkeypatch.setitem(PACKAGES, "tract", ("no_such_module", "tract"))
    onnx.save(parsed("g (float[9] x) => (float[9] y) { y = Neg(x) }"), "inputs.onnx")
    onnx.save(parsed("g (float[8] x) => (float[8] z) { z = Neg(x) }"), "outputs.onnx")
    assert_one_error(command("diff", "m.onnx", *options), phrase)


def test_a_relative_path_is_of_the_current_folder(tmp_path, monkeypatch):
    for depth in (1, 2):
        (tmp_path / str(depth)).mkdir()
        monkeypatch.chdir(tmp_path / str(depth))
        onnx.save(layers(depth=depth), "m.onnx")
        assert onnx_stable.diff("m.onnx", inputs=rows(1)).passed


def test_an_overflow_that_does_no_harm_is_not_the_cause():
    model = parsed("""g (float[2] x) => (float[2] y) { one = Constant<value = float {1}>()
        e = Exp(x) s = Add(e, one) r = Reciprocal(s) y = Sub(one, r) }""")
    result = onnx_stable.diff(model, inputs={"x": np.float32([100, -20])})
    assert {each.cause for each in result.departures} == {"cancellation"}
