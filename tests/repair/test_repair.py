"""`repair`, judged on inputs that it never saw, against formulas in float64 that do not cancel."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from diff.test_diff import LARGE, cancelling, layers, true_roots
from files.samples import assert_one_error, command
from half.networks import rows, weight, with_weights
from rules.sketch import parsed

import onnx_stable
from onnx_stable._repair.remedy import Kind

ONE = "one = Constant<value = float {1}>() "


def run(model, x):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def uniform(low, high, shape=(64,), dtype=np.float32):
    return lambda seed: np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def vector(body, size=64):
    return parsed(f"g (float[{size}] x) => (float[{size}] y) {{ {ONE} {body} }}")


KINDS = {
    "roots": (
        vector("s = Add(x, one) a = Sqrt(s) b = Sqrt(x) y = Sub(a, b)"),
        uniform(1e6, 2e6),
        lambda x: 1 / (np.sqrt(x + 1) + np.sqrt(x)),
    ),
    "beyond float64": (
        vector("s = Add(x, one) a = Reciprocal(x) b = Reciprocal(s) y = Sub(a, b)"),
        uniform(1e14, 2e14),
        lambda x: 1 / (x * (x + 1)),
    ),
    "a sigmoid's tail": (
        vector("p = Sigmoid(x) y = Atan(p)"),
        uniform(-30, -17),
        lambda x: np.arctan(1 / (1 + np.exp(-x))),
    ),
    "a pooled variance": (
        parsed("""g (float[1, 1, 64] x) => (float[1, 1, 8] y) { q = Mul(x, x)
            a = AveragePool<kernel_shape = [8], strides = [8]>(q)
            m = AveragePool<kernel_shape = [8], strides = [8]>(x) b = Mul(m, m) y = Sub(a, b) }"""),
        uniform(3000, 3010, (1, 1, 64)),
        lambda x: x.reshape(1, 1, 8, 8).var(-1),
    ),
    "a long running sum": (
        parsed("""g (float[400000] x) => (float[400000] y) {
            axis = Constant<value = int64 {0}>() y = CumSum(x, axis) }"""),
        lambda seed: np.full(400_000, 0.1 + seed / 7, np.float32),
        lambda x: x * np.arange(1, len(x) + 1),
    ),
    "integers through floats": (
        parsed(f"""g (int64[64] x) => (int64[64] y) {{ {ONE}
            f = Cast<to = 1>(x) s = Add(f, one) y = Cast<to = 7>(s) }}"""),
        uniform(2**30, 2**31, dtype=np.int64),
        lambda x: x + 1,
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_cure_holds_on_unseen_inputs(name):
    model, draw, formula = KINDS[name]
    unseen, before = draw(1), model.SerializeToString()
    true = formula(unseen.astype(np.float64))
    tolerance = 0 if unseen.dtype == np.int64 else 1e-4
    assert not np.allclose(run(model, unseen), true, tolerance, 0)
    result = onnx_stable.repair(model, {"x": draw(0)})
    assert result.passed and result.error <= 1e-4 < result.error_before
    np.testing.assert_allclose(run(result.model, unseen), true, tolerance)
    assert model.SerializeToString() == before
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )
    assert {node.domain for node in result.model.graph.node} == {""}


def test_a_known_form_gets_its_rule_and_nothing_dearer():
    result = onnx_stable.repair(vector("p = Sigmoid(x) y = Log(p)"), {"x": uniform(-90, 9)(0)})
    assert [(each.kind, each.action) for each in result.changes] == [(Kind.RULE, "log-sigmoid")]


def test_no_remedy_gives_a_padded_row_a_wrong_number():
    body = "w = Softplus(y) a = Add(x, w) b = Sub(a, z) c = Sub(x, z) p = Sigmoid(b) q = Sigmoid(c)"
    inputs = "float[1, 2] x, float[1, 2] y, float[1, 2] z"
    model = parsed(f"g ({inputs}) => (float[1, 2] out) {{ {body} d = Sub(p, q) out = Log(d) }}")
    feeds = {"x": [-1e9, 1], "y": [0, 0], "z": [-1e9, 0]}
    feeds = {name: np.array([each], np.float32) for name, each in feeds.items()}
    repaired = onnx_stable.repair(model, feeds).model.SerializeToString()
    padded = onnxruntime.InferenceSession(repaired).run(None, feeds)[0][0, 0]
    assert padded == -np.inf or padded == pytest.approx(np.log(2 / 3 - 1 / 2), rel=1e-4)


def test_a_big_weight_stays_as_it_is():
    table = np.tile(np.abs(weight(0, 1e5)), (5, 5))
    model = with_weights(
        f"""g (float[2, 320] x) => (float[2, 320] y) {{ {ONE} h = MatMul(x, w)
        s = Add(h, one) a = Sqrt(s) b = Sqrt(h) y = Sub(a, b) }}""",
        w=table,
    )
    result = onnx_stable.repair(model, {"x": uniform(0, 1, (2, 320))(0)})
    assert result.passed and result.changes
    assert model.graph.node[1] in result.model.graph.node
    assert model.graph.initializer[0] in result.model.graph.initializer


def test_what_is_kept_is_named_as_the_reason():
    result = onnx_stable.repair(cancelling(), LARGE, keep=["*"])
    assert not result.passed and result.model == cancelling()
    assert "--keep" in result.departures[0].advice


def test_lost_information_is_called_that():
    result = onnx_stable.repair(vector("r = Relu(x) y = Log(r)"), {"x": uniform(-1, 1)(0)})
    assert not result.passed
    assert result.departures[0].values == ("y",) and "lost" in result.departures[0].advice


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(cancelling(), "my model.onnx")
    np.savez("x.npz", **LARGE)


def test_check_prints_the_command_that_cures_it(folder):
    model, draw, formula = KINDS["a pooled variance"]
    onnx.save(model, "my model.onnx")
    np.savez("x.npz", x=draw(0))
    (finding,) = onnx_stable.check("my model.onnx", inputs="x.npz").findings
    assert (finding.rule, finding.severity) == ("inaccurate", "error") and "y" in finding.nodes
    ran = command(*shlex.split(finding.remedy.split("`")[1])[1:], "--json")
    document = json.loads(ran.out)
    assert (ran.status, document["passed"]) == (0, True)
    assert min(document["seconds_before"], document["seconds_after"]) > 0
    got = run(onnx.load("repaired.onnx"), draw(1))
    np.testing.assert_allclose(got, formula(draw(1).astype(np.float64)), 1e-4)
    assert onnx_stable.check("repaired.onnx", inputs="x.npz").passed


def test_a_search_finds_a_finite_wrong_value():
    report = onnx_stable.check(cancelling(), search=True, range={"x": (0, 1e6)})
    (finding,) = report.findings
    x = finding.inputs["x"]
    assert finding.rule == "inaccurate"
    assert not np.allclose(run(cancelling(), x), true_roots(x), 1e-4, 0)


def test_a_right_model_comes_back_byte_for_byte(folder):
    onnx.save(layers(), "right.onnx")
    np.savez("rows.npz", **rows(1))
    assert command("repair", "right.onnx", "-o", "out.onnx", "--inputs", "rows.npz").status == 0
    assert Path("out.onnx").read_bytes() == Path("right.onnx").read_bytes()


def test_an_uncured_model_is_written_with_status_1(folder):
    ran = command("repair", "my model.onnx", "-o", "out.onnx", "--inputs", "x.npz", "--keep", "*")
    assert ran.status == 1 and onnx.load("out.onnx") == cancelling()


def test_the_referee_is_no_target(folder):
    assert_one_error(command("repair", "my model.onnx", "-o", "o.onnx", "--on", "exact"), "judges")


def test_a_running_product_is_judged_and_cured():
    text = """g (float[4] x) => (float[4] y) { axis = Constant<value = int64 {0}>()
        p = CumProd(x, axis) s = Sqrt(p) y = Sqrt(s) }"""
    model, x = parsed(text, opset=26, ir_version=13), np.float32([3e-30, 2e-30, 5e20, 7e20])
    assert onnx_stable.diff(model, inputs={"x": x}).departures[0].cause == "underflow"
    got = run(onnx_stable.repair(model, {"x": x}).model, x)
    np.testing.assert_allclose(got, np.cumprod(x.astype(np.float64)) ** 0.25, 1e-6)


def test_a_float64_epsilon_that_the_optimiser_would_delete():
    body = "eps = Constant<value = double {1e-300}>() p = Softmax(x) s = Add(p, eps) y = Log(s)"
    model, x = parsed(f"g (double[2] x) => (double[2] y) {{ {body} }}"), np.array([0.0, -800])
    assert [each.rule for each in onnx_stable.check(model).findings] == ["lost-epsilon"]
    repaired = onnx_stable.repair(model, {"x": x}).model
    assert run(repaired, x)[1] == pytest.approx(-300 * np.log(10))
    assert onnx_stable.check(repaired).passed
