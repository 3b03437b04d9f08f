"""Sites inside and across subgraphs and functions, and graphs that onnx.checker refuses."""

import numpy as np
import onnx
import pytest
from harness import assert_all_right, assert_fixed, extreme_rows, rewritten, run, runs_of
from sketch import F32, F64, log, op, op_types, parsed, sigmoid, sketch, softmax
from truth import truth

import onnx_stable
from onnx_stable._build.builder import builder_of
from onnx_stable._engine import rewrite_model
from onnx_stable.rewriters.rule import Example, Fix, Rule, RuleSet, finds

X = extreme_rows(F32)
LOG_SIGMOID = sketch(lambda x: log(sigmoid(x)))
LOG_SOFTMAX = sketch(lambda x: log(softmax(x)))
LOCAL = ', "local": 1'
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def branching(then, otherwise, before="", after="y = Identity(r)"):
    return parsed(f"""
        g (float[n, 6] x, bool c) => (float[n, 6] y) {{
            {before}
            r = If(c) <then_branch = a () => (float[n, 6] t) {{ {then} }},
                       else_branch = b () => (float[n, 6] e) {{ {otherwise} }}>
            {after}
        }}""")


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        branching("p = Sigmoid(x) t = Log(p)", "p = Softmax(x) e = Log(p)"),
        branching("t = Log(p)", "e = Log(q)", before="p = Sigmoid(x) q = Softmax(x)"),
        branching("t = Sigmoid(x)", "e = Softmax(x)", after="y = Log(r)"),
        branching("t = Identity(p)", "e = Softmax(x)", before="p = Sigmoid(x)", after="y = Log(r)"),
    ],
    ids=["inside", "into", "out-of", "through"],
)
def test_if(model, taken, mode, provider):
    like = LOG_SIGMOID if taken else LOG_SOFTMAX
    assert_fixed(model, {"x": X, "c": np.array(taken)}, mode, provider, like=like)


LOOP = """
    g (float[n, 6] x, int64 trips) => (float[?, n, 6] each, float[n, 6] last, float[n, 6] kept) {
        go = Constant <value = bool {1}> ()
        start = Softmax(x)
        final, kept, all = Loop(trips, go, start, x) <body = b (int64 i, bool c, float[n, 6] old,
                float[n, 6] same) => (bool d, float[n, 6] new, float[n, 6] again, float[n, 6] one) {
            d = Identity(c)
            again = Identity(same)
            new = Sigmoid(same)
            one = Softmax(same)
        }>
        each = Log(all)
        last = Log(final)
    }"""


@pytest.mark.parametrize("trips", [0, 2])
def test_out_of_a_loop(trips, mode):
    def like(x):
        each = op.Expand(log(softmax(x)).unsqueeze(0), [2, 1, 1])
        return each, log(sigmoid(x) if trips else softmax(x)), op.Identity(x)

    model, expected = parsed(LOOP), sketch(like)
    if not trips:
        del model.graph.output[0], expected.graph.output[0]
    assert_fixed(model, {"x": X, "trips": np.array(trips)}, mode, like=expected)


def test_into_a_loop_as_unchanging_state(mode):
    model = parsed("""
        g (float[n, 6] x) => (float[?, n, 6] y) {
            p = Sigmoid(x)
            once = Constant <value = int64 {1}> ()
            q, y = Loop(once, "", p) <body = b (int64 i, bool c, float[n, 6] s)
                    => (bool d, float[n, 6] t, float[n, 6] l) {
                d = Identity(c)
                t = Identity(s)
                l = Log(s)
            }>
        }""")
    assert_fixed(model, {"x": X}, mode, like=sketch(lambda x: log(sigmoid(x)).unsqueeze(0)))


def test_into_and_out_of_a_scan(mode):
    model = parsed("""
        g (float[n, 6] x) => (float[n, 6] inner, float[n, 6] outer, float[n] last) {
            p = Softmax(x)
            first = Constant <value = int64 {0}> ()
            column = Gather <axis = 1> (x, first)
            final, inner, q = Scan(column, p, x) <num_scan_inputs = 2, scan_input_axes = [1, 1],
                    scan_output_axes = [1, 1], body = b (float[n] s, float[n] a, float[n] z)
                    => (float[n] t, float[n] l, float[n] u) {
                t = Sigmoid(z)
                l = Log(a)
                u = Sigmoid(z)
            }>
            outer = Log(q)
            last = Log(final)
        }""")

    def like(x):
        return log(softmax(x)), log(sigmoid(x)), log(sigmoid(op.Gather(x, np.int64(5), axis=1)))

    assert_fixed(model, {"x": X}, mode, like=sketch(like))


def test_one_function_called_with_two_types_and_axes(mode, provider):
    model = parsed(
        f"""
        g (float[n, 6] x) => (float[n, 6] a, double[n, 6] b) {{
            a = local.Head <along = 0> (x)
            wide = Cast <to = 11> (x)
            b = local.Head(wide)
        }}
        {FUNCTION} Head <along> (z) => (l) {{ p = Softmax <axis: int = @along> (z) l = Log(p) }}
        """,
        domains=LOCAL,
    )
    like = sketch(lambda x: (log(softmax(x, 0)), log(softmax(x.cast(F64)))))
    result = assert_fixed(model, {"x": X}, mode, provider, like=like)
    assert [site.scope for site in result.sites] == ["function Head"] * 2


def test_across_nested_functions_leaves_other_calls_closed(mode, provider):
    model = parsed(
        f"""
        g (float[n, 6] x) => (float[n, 6] a, float[n, 6] b) {{
            p = local.Outer(x)
            a = local.Logarithm(p)
            size = Abs(x)
            b = local.Logarithm(size)
        }}
        {FUNCTION} Outer (z) => (p) {{ flipped = local.Flip(z) p = Sigmoid(flipped) }}
        {FUNCTION} Flip (z) => (w) {{ w = Transpose <perm = [0, 1]> (z) }}
        {FUNCTION} Logarithm (p) => (l) {{ l = Log(p) }}
        """,
        domains=LOCAL,
    )
    like = sketch(lambda x: (log(sigmoid(x)), log(op.Abs(x))))
    result = assert_fixed(model, {"x": X}, mode, provider, like=like)
    assert [n.op_type for n in result.model.graph.node if n.domain == "local"] == [
        "Flip",
        "Logarithm",
    ]
    assert [f.name for f in result.model.functions if f.domain == "local"] == ["Flip", "Logarithm"]


def test_function_with_a_subgraph_and_a_passed_through_output(mode):
    model = parsed(
        f"""
        g (float[n, 6] x, bool c) => (float[n, 6] y, float[n, 6] same) {{ y, same = local.F(x, c) }}
        {FUNCTION} F (z, c) => (l, w) {{
            w = Identity(z)
            p = Sigmoid(z)
            l = If(c) <then_branch = a () => (float[n, 6] t) {{ t = Log(p) }},
                       else_branch = b () => (float[n, 6] e) {{ e = Neg(p) }}>
        }}""",
        domains=LOCAL,
    )
    like = sketch(lambda x: (log(sigmoid(x)), op.Identity(x)))
    assert_fixed(model, {"x": X, "c": np.array(True)}, mode, like=like)


def test_unsorted_nodes_and_the_domain_spelled_out(mode, provider):
    model = sketch(lambda x: log(sigmoid(x)))
    model.graph.node.reverse()
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    assert_fixed(model, {"x": X}, mode, provider, like=LOG_SIGMOID)


@pytest.mark.parametrize("opset", [13, 18])
def test_type_unknown_after_an_operator_without_a_schema(opset, mode):
    model = parsed(
        """g (float[n, 6] x) => (double[n, 6] y) {
            r = com.microsoft.Trilu <upper = 1> (x)
            p = Sigmoid(r)
            l = Log(p)
            y = Cast <to = 11> (l)
        }""",
        opset,
        domains=', "com.microsoft": 1',
    )
    if opset < 15:
        assert "element type is unknown" in rewritten(model, mode).skipped[0].reason
    else:
        like = sketch(lambda x: log(sigmoid(op.Trilu(x))))
        assert_fixed(model, {"x": X}, mode, like=like, rtol=1e-5, atol=1e-6)


def test_dimension_names_are_not_trusted_to_be_equal(mode, provider):
    """Both say `rows`, but onnxruntime lets one be 1, and the shape must not shrink with it."""
    model = sketch(lambda x, y: log(sigmoid(x) * sigmoid(y) / sigmoid(y)))
    assert_fixed(model, {"x": X[3:4], "y": extreme_rows(F32, 1, masked=False)}, mode, provider)


def test_an_input_declared_as_a_scalar_may_be_fed_a_matrix(mode):
    model = sketch(lambda x: log(op.Exp(x).sum(None, keep=False)), shape=[])
    assert_fixed(model, {"x": X}, mode)


def test_a_fix_that_uncovers_another_is_followed_up():
    """Once the fixed value is opaque, nothing bounds the outer Exp, so its Log becomes a site."""

    def function(x):
        return log(op.Exp(op.Exp(op.Tanh(x)) - 1) + 3)

    rules = [site.rule for site in rewritten(sketch(function), "custom").sites]
    assert rules == ["expm1", "log-add-exp"]


def test_a_body_input_that_shadows_an_outer_name(mode):
    model = parsed("""
        g (float[2] x) => (float[?, 2] y) {
            p = Sigmoid(x)
            once = Constant <value = int64 {1}> ()
            other = Neg(x)
            q, y = Loop(once, "", other) <body = b (int64 i, bool c, float[2] x)
                    => (bool d, float[2] t, float[2] l) {
                d = Identity(c)
                t = Neg(x)
                l = Log(p)
            }>
        }""")
    like = sketch(lambda x: log(sigmoid(x)).unsqueeze(0), shape=[2])
    result = assert_fixed(model, {"x": np.array([-200, 3], F32)}, mode, like=like)
    # onnxslim removes an Identity, and the body would then read its own x.
    assert "Identity" not in op_types(result.model)


@pytest.mark.parametrize("pair", ["a = Tanh(x) u = Atanh(a)", "a = Exp(x) u = Log(a)"])
def test_a_float16_pair_that_cancels_and_that_only_a_subgraph_reads(pair, mode):
    model = parsed(f"""
        g (float16[3] x, bool c) => (float16[3] y) {{
            {pair}
            y = If(c) <then_branch = a () => (float16[3] t) {{ t = Neg(u) }},
                       else_branch = b () => (float16[3] e) {{ e = Abs(u) }}>
        }}""")
    x = np.array([-30, 0.5, 200], np.float16)
    (got,) = run(rewritten(model, mode).model, {"x": x, "c": np.array(True)})
    assert got.tolist() == [30, -0.5, -200]


@pytest.mark.parametrize(
    "called", ["y = local.sums(x)", "e = Sigmoid(x) l = Log(e) y = local.sums(l)"]
)
def test_a_scan_inside_a_function_runs_with_the_library(called):
    model = parsed(
        f"""g (float[n, 6] x) => (float[n, 6] y) {{ {called} }}
        {FUNCTION} sums (x) => (y) {{
            e = Exp(x)
            rows = Shape <end = 1> (x)
            zero = ConstantOfShape(rows)
            last, all = Scan(zero, e) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_output_axes = [1], body = b (float[] s, float[] v) => (float[] t, float[] o) {{
                    t = Add(s, v)
                    o = Identity(t)
                }}>
            y = Log(all)
        }}""",
        domains=LOCAL,
    )
    terms = sigmoid if "Sigmoid" in called else op.Exp
    like = sketch(lambda x: log(op.CumSum(terms(x), np.int64(1))))
    assert_fixed(model, {"x": X}, "custom", like=like)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("shape", [(3,), (3, 3), (2, 3, 3)])
def test_a_gemm_of_any_rank(shape, transposed):
    def form(a, b):
        return log(op.Gemm(op.Exp(a), op.Exp(b), transA=transposed, transB=1))

    model, rng = sketch(form, opset=29, a=shape, b=(4, 3)), np.random.default_rng(0)
    feeds = {"a": rng.normal(0, 90, shape).astype(F32), "b": rng.normal(0, 90, (4, 3)).astype(F32)}
    fixed = rewritten(model).model
    fixed.opset_import[0].version = 28  # onnxruntime's newest, where the new nodes mean the same
    assert_all_right(run(fixed, feeds), truth(model, feeds), feeds)


def test_an_initializer_that_the_caller_can_override_is_not_one(mode):
    model = sketch(lambda x: log(1 - sigmoid(x)), shape=[])
    model.graph.input.append(onnx.helper.make_tensor_value_info("c0", 1, []))
    feeds = {"x": np.array(0, F32), "c0": np.array(2.5, F32)}
    for (got,) in runs_of(rewritten(model, mode, enable=["all"]), feeds, mode):
        assert got == pytest.approx(np.log(2))


def test_unread_nodes_metadata_and_unrelated_value_info_stay():
    model = parsed("""
        g (float[2] x) => (float[2] y) <float[2] p, float[2] spare> {
            spare = Cos(x)
            p = Sigmoid(x)
            y = Log(p)
        }""")
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    graph = rewritten(model).model.graph
    assert graph.node[0] == model.graph.node[0]
    assert [info.name for info in graph.value_info] == ["spare"]
    assert {node.doc_string for node in graph.node[1:]} == {"onnx-stable: log-sigmoid"}


def test_a_model_edited_after_a_custom_rewrite_keeps_one_function():
    model = rewritten(LOG_SIGMOID, "custom").model
    model.graph.node.add(op_type="Sigmoid", input=["x"], output=["p"])
    model.graph.node.add(op_type="Log", input=["p"], output=["again"])
    model.graph.output.add(name="again")
    result = rewritten(model, "custom")
    assert op_types(result.model) == ["StableLogSigmoid"] * 2
    assert len(result.model.functions) == 1
    assert np.array_equal(*run(result.model, {"x": X}))


@pytest.mark.slow
def test_a_long_chain_of_moves_needs_no_stack():
    def function(x):
        p = softmax(x)
        for _ in range(3000):
            p = p.T
        return log(p)

    after = op_types(onnx_stable.rewrite(sketch(function), "custom").model)
    assert after == ["StableLogSoftmax"] + ["Transpose"] * 3000


def test_a_rule_that_breeds_its_own_sites_is_stopped_and_reported():
    asked = []

    @Rule("breeding", "", "", fixes=Example("Sin(x)", x=[1]), leaves="x")
    @finds("Sin")
    def thrice(root):
        asked.append(root)
        x, builder = root.inputs[0], builder_of(root)
        return Fix(lambda: sum((builder.op("Sin", x + n) for n in (1, 2, 3)), x), lambda _: False)

    outcome = rewrite_model(sketch(lambda x: op.Sin(x)), RuleSet.of(thrice))
    assert not outcome.sites and "taken for a naive one" in outcome.skipped[0].reason
    assert len(asked) < 3**3
