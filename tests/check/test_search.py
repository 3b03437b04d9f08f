"""`check --search`, severities, and what `check` promises of a rewrite."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from verify.handmade import LAST, LOG_SIGMOID, LOG_SIGMOID_FIXED, ONE, model, number

import onnx_stable
from onnx_stable import InputError, check
from onnx_stable._cli import main

TWO = {"inputs": "float[N, 6] x, float[N, 6] z"}
MILD = np.array([[-3, -1, 0.5, 1, 2, 3]], np.float32)
FAR = np.array([[-200, -100, 0, 1, 2, 3]], np.float32)


def of_rule(report, rule="non-finite"):
    return next((finding for finding in report.findings if finding.rule == rule), None)


def is_finite_on(subject, feeds):
    outputs = onnxruntime.InferenceSession(subject.SerializeToString()).run(None, dict(feeds))
    return all(np.isfinite(each).all() for each in outputs)


def test_a_form_that_no_rule_knows_is_broken_by_its_mildest_input():
    subject = model("e = Sinh(x) y = Sin(e)")
    found = of_rule(check(subject, search=True))
    assert (found.nodes, found.fixable, found.severity) == (("e",), False, "error")
    assert not is_finite_on(subject, found.inputs)
    (value,) = found.inputs["x"][found.inputs["x"] != 0]
    assert np.log(np.finfo(np.float32).max) < abs(value) < 91


def test_a_saved_input_replays_and_no_file_is_written_over(tmp_path, capsys):
    path, folder = str(tmp_path / "m.onnx"), tmp_path / "found"
    onnx.save(model(LOG_SIGMOID), path)
    folder.mkdir()
    (folder / "m.npz").write_text("mine")
    assert main(["check", path, "--search", "--save-inputs", str(folder), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["models"][0]["findings"][0]
    assert (found["rule"], found["fixable"]) == ("non-finite", True)
    assert (folder / "m.npz").read_text() == "mine"
    assert np.load(found["sample"])["x"].tolist() == found["inputs"]["x"]
    assert of_rule(check(path, inputs=found["sample"])).breaks == found["breaks"]


@pytest.mark.parametrize(
    "body",
    [
        LOG_SIGMOID_FIXED,
        ONE + "n = Neg(x) e = Exp(n) s = Add(one, e) y = Div(x, s)",
        "zero = Constant<value = float {0}>() l = Log(x) k = Greater(x, zero) y = Where(k, l, x)",
    ],
)
def test_a_sound_model_has_no_failing_input(body):
    report = check(model(body), search=True)
    assert of_rule(report) is None and of_rule(report, "inaccurate") is None
    assert "none broke the model" in report.notes[0]


def test_the_search_stays_inside_a_range():
    subject = model("y = Sqrt(x)")
    assert check(subject, search=True, range={"x": (0, 5)}).passed
    found = of_rule(check(subject, search=True, range=["x=-9:-2"]))
    assert (found.inputs["x"] == -2).all()


def test_integers_stay_valid_and_reach_every_row():
    table = np.ones((50, 6), np.float32)
    table[-1] = -1
    subject = model("r = Gather(table, ids) y = Sqrt(r)", "int64[N] ids", table=table)
    assert of_rule(check(subject, search=True)).inputs["ids"].max() == 49


def test_a_single_frame_is_tried():
    body = ONE + LAST + "s = Shape<start = 1>(x) n = Cast<to = 1>(s) "
    body += "d = Sub(n, one) t = Tanh(x) m = ReduceSum(t, last) y = Div(m, d)"
    found = of_rule(check(model(body, "float[N, T] x", "float[N, 1] y"), search=True))
    assert found.inputs["x"].shape == (1, 1)


@pytest.mark.parametrize(
    ("options", "severity"),
    [
        ({}, "warning"),
        ({"inputs": {"x": MILD}}, "warning"),
        ({"inputs": {"x": FAR}}, "error"),
        ({"search": True}, "error"),
        ({"search": True, "range": "x=-14:14"}, "error"),  # at 14 it has one digit
        ({"search": True, "range": "x=-2:2"}, "info"),
    ],
)
@pytest.mark.slow
def test_severity_and_the_gate(options, severity):
    order = ["error", "warning", "info"]
    for gate in order:
        report = check(model(LOG_SIGMOID), fail_on=gate, **options)
        assert of_rule(report, "log-sigmoid").severity == severity
        assert report.passed == (order.index(gate) < order.index(severity))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"range": "x=0:1"}, "add --search"),
        ({"save_inputs": "found"}, "add --search"),
        ({"fail_on": "fatal"}, "unknown severity"),
        ({"expected": {"y": MILD}}, "needs the --inputs"),
        ({"inputs": [{"x": MILD}] * 2, "expected": {"y": MILD}}, "for each sample"),
    ],
)
def test_bad_options(options, problem):
    with pytest.raises(InputError, match=problem):
        check(model(LOG_SIGMOID), **options)


def test_nothing_is_fixable_while_the_rewritten_model_breaks_further_on():
    subject = model("p = Sigmoid(x) a = Log(p) r = Sqrt(z) y = Add(a, r)", **TWO)
    report = check(subject, inputs={"x": FAR, "z": MILD})
    assert not any(finding.fixable for finding in report.findings)
    assert of_rule(report).nodes == ("a",)
    assert "breaks at the Sqrt node r" in of_rule(report).remedy


def test_an_infinity_that_is_set_where_a_probability_underflows_is_no_mask():
    """As in PyTorch's KL divergence of two Bernoulli distributions."""
    body = """zero = Constant<value = float {0}>() q = Sigmoid(x) k = Equal(q, zero) n = NonZero(k)
        at = Transpose(n) count = Shape<end = 1>(at) fill = Expand(inf, count)
        y = ScatterND(x, at, fill)"""
    found = of_rule(check(model(body, inf=np.array(np.inf, np.float32)), inputs={"x": FAR}))
    assert found.nodes == ("q", "k") and "too small for its type: float32" in found.breaks


def test_forbidden_transitions_are_no_mask_where_a_path_is_left():
    allowed = np.where(np.eye(6), 0, -np.inf).astype(np.float32)
    body = "p = Softmax(x) e = Exp(t) s = MatMul(p, e) y = Log(s)"
    assert of_rule(check(model(body, t=allowed), inputs={"x": FAR})).nodes == ("y",)
    allowed[0, 0] = -np.inf
    assert of_rule(check(model(body, t=allowed), inputs={"x": MILD})) is None


def test_the_first_output_that_differs_is_named():
    subject = model("a = Neg(x) b = Abs(x) c = Relu(x)", outputs="float a, float b, float c")
    for output in subject.graph.output:
        output.type.CopyFrom(subject.graph.input[0].type)
    right = {"a": -MILD, "b": abs(MILD) * (1 + 1e-6), "c": MILD.clip(0)}
    assert check(subject, inputs={"x": MILD}, expected=right).passed
    (found,) = check(subject, inputs={"x": MILD}, expected=right | {"b": MILD, "c": MILD}).findings
    assert (found.rule, found.output, found.fixable) == ("output-differs", "b", False)
    assert found.breaks == "2 of 6 values differ; the worst is 3 at [0, 0], for -3"


def test_a_difference_that_a_rule_cures_is_fixable():
    x = np.full((1, 6), -14, np.float32)
    report = check(model(LOG_SIGMOID), inputs={"x": x}, expected={"y": -np.logaddexp(0, -x)})
    assert "log-sigmoid" in of_rule(report, "output-differs").remedy


def from_pytorch(node, name, call):
    text = f"%{name} : [num_users=1] = call_function[target=torch.ops.aten.{call}, kwargs = {{}})"
    node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=text)
    trace = 'File "loss.py", line 7, in forward\n    return f(x)'
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)


@pytest.mark.parametrize(("argument", "is_lost"), [("%add", True), ("%abs_1", False)])
def test_a_deleted_epsilon_is_read_from_the_exporters_metadata(argument, is_lost):
    subject = model("a = Abs(x) y = Log(a)")
    from_pytorch(subject.graph.node[0], "abs_1", "abs.default](args = (%x,)")
    from_pytorch(subject.graph.node[1], "log", f"log.default](args = ({argument},)")
    found = [(f.rule, str(f.source)) for f in check(subject).findings]
    assert found == [("lost-epsilon", "loss.py:7: return f(x)")] * is_lost


@pytest.mark.parametrize(("smoothing", "is_lost"), [("0.1", True), ("0.0", False)])
def test_ignored_label_smoothing(smoothing, is_lost):
    subject = model("y = SoftmaxCrossEntropyLoss(x, t)", "float[N, 6] x, int64[N] t", "float y")
    call = f"cross_entropy_loss.default](args = (%x, %t, None, 1, -100, {smoothing})"
    from_pytorch(subject.graph.node[0], "loss", call)
    found = [(f.rule, f.source.line) for f in check(subject).findings]
    assert found == [("ignored-argument", 7)] * is_lost


@pytest.mark.parametrize("options", [{}, {"inputs": {"x": MILD}}, {"search": True}])
def test_a_model_that_does_not_load_is_never_clean(options):
    subject = model(number("k", 2.0) + "h = Cast<to = 10>(x) y = Mul(h, k)")
    found = of_rule(check(subject, **options), "unloadable")
    assert (found.severity, found.fixable) == ("error", False)


def test_a_custom_op_without_its_function_is_a_finding_that_rewrite_fixes():
    fused = onnx_stable.rewrite(model(LOG_SIGMOID), "custom").model
    fused.ClearField("functions")
    (found,) = check(fused).findings
    assert (found.rule, found.fixable, found.severity) == ("custom-op", True, "error")
    assert "dropped the function" in found.breaks
    assert check(onnx_stable.rewrite(fused).model).passed


def test_no_finding_depends_on_a_doc_string():
    fixed = onnx_stable.rewrite(model(LOG_SIGMOID)).model
    naive = model(LOG_SIGMOID)
    naive.graph.node[1].doc_string = fixed.graph.node[-1].doc_string
    for node in fixed.graph.node:
        node.ClearField("doc_string")
    assert check(fixed, inputs={"x": FAR}).passed
    assert of_rule(check(naive, inputs={"x": FAR})).fixable
