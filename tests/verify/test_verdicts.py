"""`verified` means right: partial cures, given inputs, ranges, and errors that used to cancel."""

import numpy as np
import pytest
from verify.handmade import LAST, LOG_SIGMOID, LOG_SIGMOID_FIXED, ONE, model, number

import onnx_stable
from onnx_stable import InputError, verify
from onnx_stable._verify.cut_site import CutSite

BEFORE, AFTER = model(LOG_SIGMOID), model(LOG_SIGMOID_FIXED)
ONE_SIDED = ONE + "n = Neg(x) e = Exp(n) s = Add(one, e) l = Log(s) y = Neg(l)"
TWO = {"inputs": "float[N, 6] x, float[N, 6] z"}
MILD = np.array([[-3, -1, 0, 1, 2, 3]], np.float32)
FAR = np.array([[-200, -100, 0, 1, 2, 3]], np.float32)


def log_sigmoid(x):
    return -np.logaddexp(0, -x.astype(np.float64))


def test_a_form_that_is_better_and_still_overflows_is_partial():
    result = verify(BEFORE, model(ONE_SIDED))
    (site,) = result.sites
    assert (site.verdict, result.passed) == ("partial", False)
    point = site.judgement.failure
    assert point.after == -np.inf
    assert point.true == pytest.approx(point.inputs["x"][0]) and point.true < -88


def test_a_form_that_falls_back_on_the_wrong_original_is_partial():
    """It reads x itself, so it has not merely inherited the overflow of the sum."""
    total = ONE + "e = Exp(x) s = Add(one, e) "
    choice = number("edge", 200) + "far = Greater(x, edge) q = Softplus(x) y = Where(far, l, q)"
    (site,) = verify(model(total + "y = Log(s)"), model(total + "l = Log(s) " + choice)).sites
    assert (site.verdict, site.judgement.inherited) == ("partial", 0)
    assert site.judgement.failure.true > 200


def test_a_fix_for_one_factor_of_two_is_partial():
    second = ONE + "f = Exp(z) q = Add(one, f) "
    before = model(second + "e = Exp(x) p = Add(one, e) m = Mul(p, q) y = Log(m)", **TWO)
    half = second + "s = Softplus(x) l = Log(q) y = Add(l, s)"
    assert [site.verdict for site in verify(before, model(half, **TWO)).sites] == ["partial"]


@pytest.mark.parametrize(
    ("head", "limits", "passes"),
    [
        ("h = Identity(x) ", {"x": (-80, 80)}, True),
        ("h = Identity(x) ", "x=-95:0", False),
        (number("k", 2.0) + "h = Mul(x, k) ", ["x=-40:40"], True),
        (number("k", 2.0) + "h = Mul(x, k) ", ["x=-80:80"], False),
        ("h = MatMul(x, w) ", "x=-10:10", True),
        ("h = MatMul(x, w) ", "x=-20:20", False),
        ("h = Tan(x) ", "h=-80:80", True),
    ],
)
def test_a_range_narrows_what_a_site_is_driven_with(head, limits, passes):
    weights = np.ones((6, 6), np.float32)
    pair = (model(head + t.replace("(x)", "(h)"), w=weights) for t in (LOG_SIGMOID, ONE_SIDED))
    result = verify(*pair, range=limits)
    assert result.passed == passes
    assert "driven only from" in result.sites[0].judgement.notes[0]


@pytest.mark.parametrize(
    ("limits", "problem"),
    [("q=0:1", "inputs are 'x'"), ("x=2:1", "LO at most HI"), ("x", "NAME=LO:HI")],
)
def test_a_bad_range_is_bad_input(limits, problem):
    with pytest.raises(InputError, match=problem):
        verify(BEFORE, AFTER, range=limits)


def test_an_output_that_is_still_not_finite_fails_and_names_its_node_and_sample():
    pair = [
        model(tail.replace("y =", "a =") + " r = Sqrt(z) y = Add(a, r)", **TWO)
        for tail in (LOG_SIGMOID, LOG_SIGMOID_FIXED)
    ]
    sound, negative = {"x": FAR, "z": np.abs(MILD)}, {"x": FAR, "z": MILD}
    assert verify(*pair, inputs=sound).passed
    result = verify(*pair, inputs=[sound, negative])
    assert [site.verdict for site in result.sites] == ["passed"]
    (failure,) = result.model.failures
    assert failure.startswith("on sample 1, the rewritten model breaks at the Sqrt node r")
    assert result.model.outputs[0].elements == 12


def test_a_mask_in_the_outputs_is_no_failure():
    naive = model("p = Softmax(x) y = Log(p)")
    masked = np.where(MILD == 0, -np.inf, MILD)
    assert onnx_stable.rewrite(naive, verify=True, inputs={"x": masked}).verification.passed


def test_expected_outputs_are_held_against_the_rewritten_model():
    assert verify(BEFORE, AFTER, inputs={"x": FAR}, expected={"y": log_sigmoid(FAR)}).passed
    result = verify(BEFORE, AFTER, inputs={"x": FAR}, expected={"y": log_sigmoid(FAR) + 0.5})
    assert "the output y is not as expected" in result.model.failures[0]


def one_reader_mended(between):
    """Both give p * (1 / p). onnxruntime's p is far off in its tail, so only one gives 1."""
    readers = ("r = Reciprocal(p)", ONE + "n = Neg(x) e = Exp(n) r = Add(one, e)")
    return [model(f"p = Sigmoid(x) {reader} {between} y = Mul(q, r)") for reader in readers]


def test_mending_one_reader_of_a_sigmoid_fails_where_the_readers_meet():
    result = verify(*one_reader_mended("q = Abs(p)"), range="x=-80:80")
    (site,) = result.sites
    assert site.verdict == "failed"
    assert site.judgement.reason.startswith("at y, which also reads the naive form")
    assert site.judgement.failure.true == pytest.approx(1)


@pytest.mark.parametrize(
    ("ending", "is_right"), [("k = Min(m, one) y = Max(k, one)", True), ("y = Abs(m)", False)]
)
def test_a_meeting_inside_a_new_form_is_judged_by_that_forms_result(ending, is_right):
    before, _ = one_reader_mended("q = Abs(p)")
    mended = "p = Sigmoid(x) n = Neg(x) e = Exp(n) r = Add(one, e) q = Abs(p) m = Mul(q, r) "
    assert verify(before, model(ONE + mended + ending), range="x=-80:80").passed == is_right


def test_an_output_that_moved_away_from_the_truth_fails():
    far_apart = "q0 = Abs(p) " + "".join(f"q{n + 1} = Abs(q{n}) " for n in range(60))
    pair = one_reader_mended(far_apart + "q = Abs(q60)")
    result = verify(*pair, inputs={"x": np.full((1, 6), -15, np.float32)})
    assert "the output y moved away from the truth" in result.model.failures[0]
    assert "the true value is 1," in result.model.failures[0]


def test_the_new_form_is_not_blamed_for_an_original_that_does_not_load():
    naive = model(LOG_SIGMOID, opset=99)
    result = verify(naive, model(LOG_SIGMOID_FIXED, opset=99))
    (site,) = result.sites
    assert site.verdict == "not judged"
    assert "the new form" not in site.judgement.reason
    assert not result.model.failures


def test_sites_whose_ifs_were_joined_are_each_judged():
    product = "e{0} = Exp({0}) p{0} = MatMul(e{0}, ew) l{0} = Log(p{0}) "
    body = "ew = Exp(w) " + product.format("a") + product.format("b") + "y = Add(la, lb)"
    naive = model(body, "float[N, 40] a, float[N, 40] b, float[40, 40] w", "float[N, 40] y")
    result = onnx_stable.rewrite(naive, verify=True)
    (joined,) = (node for node in result.model.graph.node if node.op_type == "If")
    assert len(joined.output) > 2
    assert result.verification.passed
    assert sum(len(site.occurrences) for site in result.verification.sites) == len(result.sites)


FUSED = {
    "log-sigmoid": LOG_SIGMOID,
    "log-softmax": "p = Softmax(x) y = Log(p)",
    "log-add-exp": "a = Exp(x) b = Exp(z) s = Add(a, b) y = Log(s)",
    "weighted": LAST + "e = Exp(x) w = Mul(e, z) s = ReduceSum(w, last) y = Log(s)",
    "matmul": "a = Exp(x) t = Transpose(z) b = Exp(t) p = MatMul(a, b) y = Log(p)",
    "shares": LAST + "e = Exp(x) w = Mul(e, z) s = ReduceSum(w, last) y = Div(w, s)",
    "mean": "p = Softmax(x) t = Transpose(z) m = MatMul(p, t) y = Log(m)",
    "gradient": ONE + "p = Sigmoid(x) d = Div(z, p) q = Sub(one, p) s = Mul(p, q) y = Mul(d, s)",
}


@pytest.mark.parametrize("has_functions", [True, False])
@pytest.mark.parametrize("case", FUSED)
@pytest.mark.slow
def test_expanding_fused_operators_verifies(case, has_functions):
    fused = onnx_stable.rewrite(model(FUSED[case], outputs="float[?, ?] y", **TWO), "custom").model
    if not has_functions:
        fused.ClearField("functions")
    result = onnx_stable.rewrite(fused, "standard", verify=True)
    assert result.sites
    assert result.verification.passed, result.verification


def test_a_crash_of_the_runtime_is_a_result():
    """A Scan over an empty axis kills onnxruntime's process."""
    scan = """a, b = Scan(s, x) <num_scan_inputs = 1, body = g (float[6] u, float[6] v) =>
        (float[6] p, float[6] q) { p = Add(u, v) q = Identity(p) }> y = Identity(b)"""
    crashing = model(scan, "float[0, 6] x, float[6] s", "float[?, 6] y")
    result = onnx_stable.rewrite(crashing, verify=True).verification
    assert result.passed
    assert any("crashed with" in note or "Scan" in note for note in result.model.notes)
    assert verify(BEFORE, AFTER).passed


def test_a_run_over_the_time_limit_is_stopped_and_names_the_setting(monkeypatch):
    monkeypatch.setenv("ONNX_STABLE_TIME_LIMIT", "0.5")
    endless = model("""y = Loop("", "", x) <body = g (int64 i, bool c, float[N, 6] v) =>
        (bool d, float[N, 6] w) { d = Identity(c) w = Neg(v) }>""")
    with pytest.raises(InputError, match="ONNX_STABLE_TIME_LIMIT raises the limit"):
        onnx_stable.check(endless, search=True)


def test_a_run_over_the_memory_limit_is_stopped_and_names_the_setting(monkeypatch):
    monkeypatch.setenv("ONNX_STABLE_MEMORY_LIMIT", "1")
    size = np.array([2**14, 2**13])
    greedy = model("t = Tile(x, n) y = ReduceSum(t)", "float[1, 6] x", "float[1, 1] y", n=size)
    with pytest.raises(InputError, match="ONNX_STABLE_MEMORY_LIMIT raises the limit"):
        onnx_stable.check(greedy, inputs={"x": MILD})


def quadrants(turned):
    return model(
        number("zero", 0.0)
        + number("pi", 3.1415927)
        + "s = Div(z, x) a = Atan(s) up = Add(a, pi) down = Sub(a, pi) left = Less(x, zero) "
        + f"{turned} angle = Where(left, t, a) y = Add(angle, angle)",
        **TWO,
    )


@pytest.mark.parametrize(
    ("turned", "passes"),
    [
        ("k = Less(z, zero) t = Where(k, down, up)", True),
        ("k = Less(z, zero) t = Where(k, up, down)", False),
        (number("e", -1e-30) + "k = Greater(z, e) t = Where(k, up, down)", False),
    ],
)
def test_an_angle_may_take_either_side_of_its_branch_cut_and_nowhere_else(turned, passes):
    before = quadrants("k = Greater(z, zero) t = Where(k, up, down)")
    assert verify(before, quadrants(turned), inputs={"x": MILD - 9, "z": MILD}).passed == passes


def test_any_other_tie_is_judged():
    before, after = (
        model(number("zero", 0.0) + ONE + f"k = {test}(x, zero) y = Where(k, one, x)")
        for test in ("Greater", "GreaterOrEqual")
    )
    assert verify(before, after).sites[0].judgement.failure.inputs == {"x": [0]}


def test_a_scan_that_leaves_its_shapes_to_inference_is_judged():
    body = """p = Scan(s, x) <num_scan_inputs = 1, body = g (float[2] u, float[2] v) => (float[] q)
        { m = MatMul(u, w) e = Exp(v) q = Mul(m, e) }> y = Log(p)"""
    naive = model(body, "float[3, 2] x, float[2] s, float[2, 2] w", "float[2] y")
    result = onnx_stable.rewrite(naive, verify=True).verification
    assert [site.verdict for site in result.sites] == ["passed"]


def test_an_empty_batch_is_held_to_the_true_shape_where_the_runtime_errs(monkeypatch):
    """As onnxruntime before 1.32 does, by leaving an empty tensor unreduced."""
    run = CutSite.run

    def unreduced(bench, feeds):
        (x,), runs = feeds.values(), run(bench, feeds)
        return runs if x.size else {name: (x, after) for name, (_, after) in runs.items()}

    monkeypatch.setattr(CutSite, "run", unreduced)
    naive = model(LAST + "e = Exp(x) s = ReduceSum(e, last) y = Log(s)", outputs="float[N, 1] y")
    assert onnx_stable.rewrite(naive, verify=True).verification.passed


def test_a_tie_at_a_threshold_is_not_an_overflow_that_the_rewrite_failed_to_mend():
    gate = "p = Softmax(x) g = Greater(p, k) c = Cast<to=1>(g) m = Mul(p, c) y = Log(m)"
    gated = model(number("k", 0.25) + gate, inputs="float[N, 5] x")
    assert onnx_stable.rewrite(gated, verify=True).verification.passed


def test_a_product_that_the_new_form_computes_again_is_not_driven_apart():
    head = "m = MatMul(x, x) l = Log(m) p = Sigmoid(x) k = Log(p) d = Sub(l, k) y = Mul(d, m)"
    half = model(head, inputs="float16[3, 3] x", outputs="float16[3, 3] y")
    sites = onnx_stable.rewrite(half, verify=True).verification.sites
    assert sites and all(site.verdict != "failed" for site in sites)


def test_an_answer_that_hangs_on_huge_exponents_is_counted_and_refuses_nothing():
    body = LAST + "a = Exp(x) b = Exp(z) p = MatMul(a, b) s = ReduceSum(p, last) y = Div(p, s)"
    shares = model(body, "float[3, 3] x, float[3, 3] z", "float[3, 3] y")
    result = onnx_stable.rewrite(shares, verify=True).verification
    assert result.passed
    assert sum(site.judgement.hanging for site in result.sites) > 0
