"""`check --inputs`: the first node that makes NaN or infinity of finite values."""

import numpy as np
import pytest
from verify.handmade import LAST, LOG_SIGMOID, LOG_SOFTMAX, ONE, model, number

import onnx_stable

HALF = {"inputs": "float16[N, 6] x", "outputs": "float16[N, 6] y"}
MASKED = {"inputs": "float[N, 6] x, bool[N, 6] keep"}
MINUS_INFINITY = "zero = Constant<value = float {0}>() masked = Log(zero) "
KEEP = np.array([[True, True, False, True, False, True]])


def event(subject, row, dtype=np.float32, **others):
    report = onnx_stable.check(subject, inputs={"x": np.array([row], dtype), **others})
    return next((finding for finding in report.findings if finding.rule == "non-finite"), None)


def test_the_node_its_values_and_the_rule_are_named():
    found = event(model(LOG_SOFTMAX), [0, 1, -200, 2, 3, 4])
    assert found.nodes == ("y",)
    assert found.breaks == "1 of 6 float32 values; the first is -inf at [0, 2], with p = 0"
    assert found.fixable
    assert "log-softmax" in found.remedy


def test_mild_inputs_and_a_rewritten_model_give_no_event():
    assert event(model(LOG_SIGMOID), [0, 1, -2, 2, 3, 4]) is None
    fixed = onnx_stable.rewrite(model(LOG_SIGMOID)).model
    assert event(fixed, [0, 1, -200, 2, 3, 4]) is None


def test_the_first_of_several_is_named():
    found = event(
        model("e = Exp(x) d = Sub(e, e) s = Sqrt(x) y = Add(d, s)"), [100, -1, 0, 0, 0, 0]
    )
    assert found.nodes == ("e",)
    assert "x = 100" in found.breaks


def test_no_rule_is_promised_where_the_true_value_overflows():
    found = event(model(ONE + "e = Exp(x) y = Sub(e, one)"), [100, 0, 0, 0, 0, 0])
    assert not found.fixable and "repair" not in found.remedy


def test_float16_overflow_that_the_cpu_hides_and_that_ends_finite():
    rms = LAST + "q = Mul(x, x) m = ReduceMean(q, last) r = Sqrt(m) y = Div(x, r)"
    found = event(model(rms, **HALF), [300, 1, 1, 1, 1, 1], np.float16)
    assert found.nodes == ("q",)
    assert "float16" in found.breaks
    assert found.fixable


def test_an_opt_in_rule_is_named_with_its_option():
    body = number("big", -1e9, "float16") + "b = Mul(pad, big) s = Add(x, b) y = Softmax(s)"
    subject = model(body, "float16[N, 6] x, float16[N, 6] pad", "float16[N, 6] y")
    found = event(subject, [1, 2, 3, 4, 5, 6], np.float16, pad=(~KEEP).astype(np.float16))
    assert found.nodes == ("big",)
    assert "--enable" in found.remedy


@pytest.mark.parametrize(
    "body",
    [
        MINUS_INFINITY + "s = Where(keep, x, masked) y = Softmax(s)",
        MINUS_INFINITY + "s = Where(keep, x, masked) p = Softmax(s) y = Log(p)",
        "k = Cast<to = 1>(keep) m = Log(k) y = Add(x, m)",
        "k = Cast<to = 1>(keep) e = Exp(x) w = Mul(e, k) y = Log(w)",
        "l = Log(x) y = Where(keep, l, x)",
        MINUS_INFINITY + "l = Log(x) y = Where(keep, l, masked)",
    ],
)
def test_masks_and_discarded_values_are_no_events(body):
    assert event(model(body, **MASKED), [1, 2, -3, 4, 0, 6], keep=KEEP) is None


def test_an_underflow_beside_a_mask_is_still_found():
    body = MINUS_INFINITY + "s = Where(keep, x, masked) p = Softmax(s) y = Log(p)"
    found = event(model(body, **MASKED), [1, 2, 3, 4, 5, -300], keep=KEEP)
    assert found.breaks.startswith("1 of 6 float32 values; the first is -inf at [0, 5]")


def test_nan_from_a_mask_is_found():
    body = MINUS_INFINITY + "s = Where(keep, x, masked) p = Softmax(s) l = Log(p) y = Mul(p, l)"
    found = event(model(body, **MASKED), [1, 2, 3, 4, 5, 6], keep=KEEP)
    assert found.nodes == ("y",)
    assert "p-log-p" in found.remedy


def test_a_saturated_sigmoid_and_a_nan_that_was_put_in_are_no_events():
    sigmoid = model(ONE + "n = Neg(x) e = Exp(n) s = Add(one, e) y = Div(one, s)")
    assert event(sigmoid, [-200, np.nan, 0, 0, 0, 0]) is None


def test_an_event_in_a_later_turn_of_a_loop():
    body = """n = Constant<value = int64 {6}>() y = Loop(n, , x) <body = g (int64 i, bool c,
        float[N, 6] v) => (bool d, float[N, 6] w) { d = Identity(c) w = Mul(v, v) }>"""
    found = event(model(body), [10, 1, 1, 1, 1, 1])
    assert (found.nodes, found.scope) == (("w",), "body of y")
    assert "v = 1e+32" in found.breaks


def test_wrong_inputs_say_what_the_model_expects():
    with pytest.raises(onnx_stable.InputError, match=r"expects x: float32\[N, 6\]"):
        event(model(LOG_SIGMOID), [1, 2, 3])
