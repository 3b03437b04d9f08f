"""`check` on the file alone."""

import numpy as np
import pytest
from verify.handmade import LAST, LOG_SIGMOID, LOG_SIGMOID_FIXED, LOG_SOFTMAX, model, number

import onnx_stable

HALF = {"inputs": "float16[N, 6] x", "outputs": "float16[N, 6] y"}
QUANTIZED = number("step", 1 / 255) + "q = QuantizeLinear(p, step) d = DequantizeLinear(q, step) "


def rules(subject):
    return [finding.rule for finding in onnx_stable.check(subject).findings]


@pytest.mark.parametrize("mode", ["standard", "custom"])
def test_a_naive_model_has_a_finding_until_it_is_rewritten(mode):
    naive = model(LOG_SIGMOID)
    untouched = naive.SerializeToString()
    report = onnx_stable.check(naive)
    (finding,) = report.findings
    assert (finding.rule, finding.nodes, finding.fixable) == ("log-sigmoid", ("p", "y"), True)
    assert "-inf" in finding.breaks
    assert not report.passed
    assert naive.SerializeToString() == untouched
    assert onnx_stable.check(onnx_stable.rewrite(naive, mode).model).passed


@pytest.mark.parametrize(
    "body",
    [
        LOG_SIGMOID_FIXED,
        "p = Sigmoid(x) y = Mul(x, p)",
        number("low", 1e-7) + "p = Softmax(x) c = Max(p, low) y = Log(c)",
        number("zero", 0.0) + "r = Max(x, zero) y = Div(x, r)",
        "p = Softmax(x) " + QUANTIZED + "y = Neg(d)",
    ],
)
def test_healthy_and_guarded_models_pass(body):
    assert rules(model(body)) == []


def test_a_site_that_rewrite_must_leave_is_a_finding_it_does_not_fix():
    (finding,) = onnx_stable.check(model(LOG_SIGMOID, opset=6)).findings
    assert not finding.fixable
    assert "opset 6" in finding.remedy


@pytest.mark.parametrize(
    "body",
    [
        LAST + "n = ReduceL2(x, last) c = Clip(n, eps) y = Div(x, c)",
        LAST + "n = ReduceL2(x, last) c = Max(eps, n) y = Div(x, c)",
        "a = Abs(x) c = Add(a, eps) r = Sqrt(c) y = Reciprocal(r)",
        "c = Add(eps, x) y = Log(c)",
    ],
)
def test_an_epsilon_that_float16_rounds_to_zero(body):
    findings = onnx_stable.check(model(number("eps", 1e-12, "float16") + body, **HALF)).findings
    assert [f.fixable for f in findings if f.rule == "lost-epsilon"] == [False]
    assert "lost-epsilon" not in rules(model(number("eps", 1e-4, "float16") + body, **HALF))


def test_quantization_between_a_probability_and_its_log():
    (finding,) = onnx_stable.check(model("p = Softmax(x) " + QUANTIZED + "y = Log(d)")).findings
    assert (finding.rule, finding.fixable) == ("quantized-probability", False)
    assert finding.nodes == ("p", "q", "d", "y")
    assert "below 0.002" in finding.breaks


def test_a_dynamo_export_gets_a_note_that_does_not_fail_it():
    exported = model("a = Abs(x) y = Log(a)")
    exported.producer_name = "pytorch"
    assert onnx_stable.check(exported).notes == ()
    exported.graph.node[1].name = "node_log"
    report = onnx_stable.check(exported)
    assert report.passed
    assert "optimize=False" in report.notes[0]


def test_the_source_line_of_a_dynamo_export():
    exported = model(LOG_SOFTMAX)
    exported.graph.node[1].metadata_props.add(
        key="pkg.torch.onnx.stack_trace",
        value='File "net.py", line 40, in forward\n    return self.head(x)\n'
        '  File "head.py", line 7, in forward\n    return x.softmax(-1).log()\n'
        '  File "env/site-packages/torch/nn/functional.py", line 9, in log\n    pass',
    )
    source = onnx_stable.check(exported).findings[0].source
    assert str(source) == "head.py:7: return x.softmax(-1).log()"


def test_the_source_line_of_a_torchscript_export():
    exported = model(LOG_SOFTMAX)
    exported.graph.node[
        1
    ].doc_string = (
        "env/site-packages/torch/nn/functional.py(9): log\nhead.py(7): forward\nnet.py(40): forward"
    )
    assert str(onnx_stable.check(exported).findings[0].source) == "head.py:7"


def test_a_zero_bias_in_float32_is_no_lost_epsilon():
    assert rules(model("c = Add(x, b) y = Div(x, c)", b=np.zeros(1, np.float32))) == []
