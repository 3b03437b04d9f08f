"""Sites are found by comparing graphs, wherever they are and whatever was renamed."""

import numpy as np
import onnx
import pytest
from verify.handmade import (
    LAST,
    LOG_SIGMOID,
    LOG_SIGMOID_FIXED,
    LOG_SOFTMAX,
    LOG_SOFTMAX_FIXED,
    ONE,
    model,
    number,
)

from onnx_stable import verify
from onnx_stable._verify.site_judge import SiteJudge

RANDOM = np.random.default_rng(0)
WEIGHTS = {f"w{n}": RANDOM.normal(size=(6, 6)).astype(np.float32) for n in range(3)}


def layers(activation, prefix="v"):
    """Three matrix products, each followed by the activation, as a function of two names."""
    names = ["x", f"{prefix}1", f"{prefix}2", "y"]
    body = "".join(
        f"{prefix}h{n} = MatMul({names[n]}, w{n}) " + activation(f"{prefix}h{n}", names[n + 1])
        for n in range(3)
    )
    return model(body, **WEIGHTS)


def naive(x, y):
    return f"{x}p = Sigmoid({x}) {y} = Log({x}p) "


def stable(x, y):
    return f"{x}n = Neg({x}) {x}s = Softplus({x}n) {y} = Neg({x}s) "


def test_equal_models_have_no_sites():
    result = verify(layers(naive), layers(naive, prefix="renamed"))
    assert result.passed
    assert result.sites == ()
    assert result.model.outputs[0].largest_difference == 0


def test_identical_sites_are_judged_once(monkeypatch):
    calls = []
    judge = SiteJudge.judge
    monkeypatch.setattr(SiteJudge, "judge", lambda self: calls.append(self) or judge(self))
    (site,) = verify(layers(naive), layers(stable)).sites
    assert [place.output for place in site.occurrences] == ["v1", "v2", "y"]
    assert len(calls) == 1


def test_sites_are_found_when_every_name_has_changed():
    result = verify(layers(naive), layers(stable, prefix="other"))
    assert result.passed
    assert [(site.before, len(site.occurrences)) for site in result.sites] == [
        ("log(sigmoid(vh0))", 3)
    ]


def test_one_wrong_site_among_right_ones_is_named():
    def mostly_stable(x, y):
        return f"{y} = Softplus({x}) " if y == "v2" else stable(x, y)

    result = verify(layers(naive), layers(mostly_stable))
    failed = [site for site in result.sites if site.verdict != "passed"]
    assert [place.output for site in failed for place in site.occurrences] == ["v2"]


def test_a_shift_that_keeps_every_name_passes():
    tail = "s = ReduceSum(e, last) l = Log(s) "
    before = model(LAST + "e = Exp(x) " + tail + "y = Sub(x, l)")
    limits = number("low", -3.4028234663852886e38) + number("high", 3.4028234663852886e38)
    shift = "top = ReduceMax(x, last) m = Clip(top, low, high) d = Sub(x, m) e = Exp(d) "
    result = verify(before, model(LAST + limits + shift + tail + "y = Sub(d, l)"))
    assert result.passed
    assert [site.occurrences[0].output for site in result.sites] == ["y"]


def test_a_changed_weight_fails():
    changed = layers(naive)
    weight = WEIGHTS["w1"].copy()
    weight[5, 5] += 0.01
    changed.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(weight, "w1"))
    assert not verify(layers(naive), changed)


def test_a_changed_corner_of_a_large_weight_fails():
    types = {"inputs": "float[1, 300] x", "outputs": "float[1, 300] y"}
    bias = RANDOM.normal(size=300).astype(np.float32)
    other = bias.copy()
    other[-1] += 1
    result = verify(
        model("y = Add(x, b)", b=bias, **types), model("y = Add(x, b)", b=other, **types)
    )
    assert [site.verdict for site in result.sites] == ["failed"]


def test_a_probability_that_stays_alive_is_derived_from_its_logit():
    before = model("p = Sigmoid(x) l = Log(p) y = Add(p, l)")
    after = model("p = Sigmoid(x) n = Neg(x) s = Softplus(n) l = Neg(s) y = Add(p, l)")
    (site,) = verify(before, after).sites
    assert (site.before, site.verdict) == ("log(sigmoid(x))", "passed")


def test_a_rewrite_may_rely_on_the_range_of_its_input():
    fixed = "y = Identity(a)"
    for producer, passes in (("Relu", True), ("Neg", False)):
        head = f"a = {producer}(x) "
        assert verify(model(head + "y = Abs(a)"), model(head + fixed)).passed == passes


def branches(then, otherwise):
    return model(
        f"""y = If(c) <then_branch = a () => (float[N, 6] t) {{ {then.replace("y", "t")} }},
        else_branch = b () => (float[N, 6] u) {{ {otherwise.replace("y", "u")} }}>""",
        inputs="float[N, 6] x, bool c",
    )


@pytest.mark.parametrize(("axis", "verdict"), [(-1, "passed"), (0, "failed")])
def test_the_branch_that_the_inputs_pass_over_is_judged_too(axis, verdict):
    after = branches(LOG_SIGMOID_FIXED, f"y = LogSoftmax<axis = {axis}>(x)")
    result = verify(branches(LOG_SIGMOID, LOG_SOFTMAX), after)
    verdicts = {site.occurrences[0].scope: site.verdict for site in result.sites}
    assert verdicts == {"then_branch of y": "passed", "else_branch of y": verdict}


@pytest.mark.parametrize("trips", [0, 3])
def test_a_site_in_a_loop(trips):
    def looped(step):
        body = f"""y = Loop(n, , x) <body = g (int64 i, bool c, float[N, 6] v)
                   => (bool d, float[N, 6] w) {{ d = Identity(c) {step} }}>"""
        return model(body, inputs="float[N, 6] x, int64 n")

    feeds = {"x": np.ones((2, 6), np.float32), "n": np.array(trips)}
    before = looped(ONE + "e = Exp(v) s = Add(e, one) w = Log(s)")
    assert verify(before, looped("w = Softplus(v)"), inputs=feeds).passed
    assert not verify(before, looped("w = Relu(v)"), inputs=feeds).passed


def test_an_operator_from_a_library_is_judged_too():
    types = {"inputs": "float[1, 1, 6] x", "outputs": "float[1, 1, 6] y"}
    after = model("y = Neg(x)", **types)
    assert verify(model("p = MaxPool<kernel_shape = [1]>(x) y = Neg(p)", **types), after).passed
    wider = model("p = MaxPool<kernel_shape = [3], pads = [1, 1]>(x) y = Neg(p)", **types)
    assert verify(wider, after).sites[0].verdict == "failed"


def test_a_wide_site_is_also_judged_at_its_own_width():
    """The float16 sum overflows only on a row longer than 65504."""
    types = {"inputs": "float16[1, 150000] x", "outputs": "float16[1, 150000] y"}
    body = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) l = Log(s) "
    by_hand = model(LAST + body + "y = Sub(d, l)", **types)
    result = verify(model(LOG_SOFTMAX_FIXED, **types), by_hand)
    assert result.sites[0].verdict == "failed"
    assert result.sites[0].judgement.failure.partial


def test_a_constant_that_depends_on_the_width_is_judged_at_that_width():
    types = {"inputs": "float[2, 500] x", "outputs": "float[2, 1] y"}
    before = model(LAST + "y = ReduceMean(x, last)", **types)
    for width, passes in ((500, True), (499, False)):
        scaled = "q = Div(x, n) y = ReduceSum(q, last)"
        assert (
            verify(before, model(LAST + number("n", float(width)) + scaled, **types)).passed
            == passes
        )


def test_a_new_form_that_refuses_an_empty_batch_fails():
    same = "s = Constant<value = int64[2] {0, -1}>() r = Reshape(x, s) y = LogSoftmax(r)"
    result = verify(model(LOG_SOFTMAX), model(same))
    assert "empty batch" in result.sites[0].judgement.reason


def test_tf2onnx_nodes_are_judged_though_the_original_does_not_load():
    careful = ONE + (
        "u = Add(x, one) d = Sub(u, one) l = Log(u) r = Div(x, d) m = Mul(l, r) "
        "a = Equal(u, one) b = Equal(u, l) c = Or(a, b) y = Where(c, x, m)"
    )
    result = verify(model("y = Log1p(x)"), model(careful))
    assert result.passed
    assert "original model does not run" in result.model.notes[0]
    assert not verify(model("y = Log1p(x)"), model(ONE + "u = Add(x, one) y = Log(u)"))


def test_bfloat16_is_judged_though_the_cpu_has_no_kernels():
    types = {"inputs": "bfloat16[N, 6] x", "outputs": "bfloat16[N, 6] y"}
    wide = "v = Cast<to = 1>(x) l = LogSoftmax<axis = {}>(v) y = Cast<to = 16>(l)"
    assert verify(model(LOG_SOFTMAX, **types), model(wide.format(1), **types)).passed
    assert not verify(model(LOG_SOFTMAX, **types), model(wide.format(0), **types)).passed


def test_a_rare_branch_that_is_tied_to_the_real_shapes_is_no_failure():
    types = {"inputs": "float[2, 200] x", "outputs": "float[2, 200] y"}
    body = (
        number("limit", 50.0)
        + """
        top = ReduceMax<keepdims = 0>(x) large = Greater(top, limit)
        y = If(large) <else_branch = b () => (float[2, 200] u) { u = LogSoftmax(x) },
            then_branch = a () => (float[2, 200] t) {
                all = Constant<value = int64[1] {400}>() flat = Reshape(x, all)
                own = Shape(x) back = Reshape(flat, own) t = LogSoftmax(back) }>"""
    )
    assert verify(model(LOG_SOFTMAX, **types), model(body, **types)).passed
