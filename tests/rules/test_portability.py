"""One standard form for every runtime and tool: what it may hold, and what it must survive."""

import numpy as np
import onnx
import onnx.inliner
import pytest
from harness import assert_all_right, assert_fixed, extreme_rows, rewritten, run, run_node_by_node
from onnxruntime.transformers.float16 import convert_float_to_float16
from sketch import F16, F32, exp, log, op, op_types, parsed, sigmoid, sketch, softmax, tanh
from truth import truth

import onnx_stable
from onnx_stable._graph.protos import all_nodes

FORMS = {
    "log-sigmoid": lambda x: log(sigmoid(x)),
    "log-softmax": lambda x: log(softmax(x)),
    "softplus": lambda x: log(1 + exp(x)),
    "log-cosh": lambda x: log(op.Cosh(x)),
    "log-sech": lambda x: log(1 - tanh(x) ** 2),
    "log-sum-exp": lambda x: log(exp(x).sum()),
    "log-add-exp": lambda x: log(exp(x) + exp(-x * 0.5)),
    "log1mexp": lambda x: log(1 - exp(-op.Abs(x))),
    "weighted softmax": lambda x: (lambda e: e / e.sum())(exp(x) * np.arange(6.0)),
    "log-cumsum-exp": lambda x: log(op.CumSum(exp(x), np.int64(1))),
    "log-matmul-exp": lambda x: log(exp(x) @ exp(x).T),
    "a survival function": lambda x: log(1 - op.Slice(softmax(x), [0], [4], [1]).sum()),
    "a scan": lambda x: (lambda c: c + log(op.CumSum(exp(x - c), np.int64(1))))(
        op.CumSum(-op.Abs(x), np.int64(1))
    ),
    "a form with a fallback": lambda x: log(softmax(x) * (softmax(-x) + softmax(x * 2))),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
# Some common runtime computes each of these naively, or lacks it.
UNTRUSTED = {"Loop", "Scan", "LogSoftmax", "Softplus", "Sigmoid", "ReduceLogSumExp", "IsNaN"}
DYNAMIC = ("rows", "columns")


def every_op(model):
    return [node.op_type for node in all_nodes(model.graph.node)]


def product(a, b):
    return log(exp(a) @ exp(b))


def opposed(m, k, n):
    """Operands whose rows and columns peak in different places."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(m, k)) - 70, rng.normal(size=(k, n)) - 70
    a[:, 0] += 140
    b[-1] += 140
    a[0] = -np.inf
    return {"a": a.astype(F32), "b": b.astype(F32)}


@each_form
def test_no_operator_that_a_runtime_gets_wrong(form):
    model = rewritten(sketch(form, shape=DYNAMIC)).model
    assert not UNTRUSTED & {*every_op(model)}
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:  # OpenVINO would fuse this into its naive SoftPlus
        if node.op_type == "Log" and (total := makers[node.input[0]]).op_type == "Add":
            assert "Exp" not in [makers[name].op_type for name in total.input if name in makers]


@each_form
def test_it_stays_right_when_converted_to_float16(form, mode):
    model = sketch(form, shape=DYNAMIC)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    converted = convert_float_to_float16(rewritten(model, mode).model, keep_io_types=True)
    x = np.concatenate([extreme_rows(F16, masked=False), [[10.5] * 6, [8, -8, 12, -12, 20, 1]]])
    feeds = {"x": x.astype(F32)}
    expected = truth(model, feeds)
    for outputs in (run(converted, feeds), run_node_by_node(converted, feeds)):
        assert_all_right(outputs, expected, feeds, rtol=4e-3, atol=1e-2)


@each_form
def test_an_empty_batch_keeps_its_shape(form, mode):
    model, feeds = sketch(form), {"x": np.zeros((0, 6), F32)}
    (got,) = run(rewritten(model, mode).model, feeds)
    assert got.shape == truth(model, feeds)[0].shape


def test_a_subgraph_holds_no_min_or_max_for_the_float16_converter_to_trip_on():
    model = parsed("""g (bool c, float[3] x) => (float[3] y) {
        y = If(c) <
            then_branch = t () => (float[3] a) { p = Sigmoid(x) a = Log(p) },
            else_branch = e () => (float[3] b) { b = Neg(x) }>
    }""")
    converted = convert_float_to_float16(rewritten(model).model, keep_io_types=True)
    x = np.array([-40, 0.5, 3], F32)
    (got,) = run(converted, {"c": np.array(True), "x": x})
    np.testing.assert_allclose(got, -np.logaddexp(0, -x.astype(float)), rtol=4e-3)


@pytest.mark.parametrize("sizes", [(3, 4, 5), (3, 12, 10), (2, 40, 9)])
@pytest.mark.parametrize("control_flow", [True, False])
def test_a_product_with_opposed_maxima(sizes, control_flow, mode):
    m, k, n = sizes
    model, feeds = sketch(product, a=(m, k), b=(k, n)), opposed(*sizes)
    result = rewritten(model, mode, no_control_flow=not control_flow)
    assert_all_right(run(result.model, feeds), truth(model, feeds), feeds)
    bodies = [node for function in result.model.functions for node in function.node]
    has_if = "If" in every_op(result.model) + [node.op_type for node in bodies]
    assert has_if == (control_flow and (mode == "custom" or min(k, n) > 8))


def test_without_control_flow_a_large_product_is_reported():
    result = rewritten(sketch(product, a=(100, 100), b=(100, 100)), no_control_flow=True)
    assert result.sites == []
    assert "--no-control-flow" in result.skipped[0].reason


@pytest.mark.parametrize(("hard", "falls_back"), [(False, False), (True, True)])
def test_an_unused_class_does_not_take_the_slow_way(hard, falls_back):
    model = rewritten(sketch(product, a=(4, 12), b=(12, 10))).model
    rng = np.random.default_rng(0)
    feeds = {"a": rng.normal(size=(4, 12)).astype(F32), "b": rng.normal(size=(12, 10)).astype(F32)}
    feeds = opposed(4, 12, 10) if hard else feeds
    feeds["b"][:, 3] = -np.inf
    (branch,) = [node for node in model.graph.node if node.op_type == "If"]
    model.graph.output.add(name=branch.input[0])
    got, condition = run(model, feeds)
    assert condition == falls_back
    assert (got[:, 3] == -np.inf).all()


@pytest.mark.parametrize(
    ("gap", "weight", "falls_back"),
    [(np.inf, 1, False), (30, 1, False), (200, 1, True), (30, 1e-36, True), (110, 1e30, True)],
)
def test_a_softmax_times_a_matrix_is_naive_until_a_term_underflows(gap, weight, falls_back, mode):
    model = sketch(lambda a, b: log(softmax(a) @ b), a=(4, 12), b=(12, 10))
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(4, 12)).astype(F32), rng.uniform(0.5, 1, (12, 10)).astype(F32)
    a[0, 5] -= gap
    b[:, 3:5], b[5, 4] = 0, weight  # an unused class, and one that only the far logit feeds
    fixed = rewritten(model, mode).model
    feeds = {"a": a, "b": b}
    assert_fixed(model, feeds, mode, loads=falls_back)
    if mode == "standard":
        (branch,) = [node for node in fixed.graph.node if node.op_type == "If"]
        fixed.graph.output.add(name=branch.input[0])
        assert run(fixed, feeds)[1] == falls_back


@pytest.mark.parametrize(
    "shapes", [((4, 12), (12, 10)), ((2, 4, 12), (12, 10)), ((12,), (12, 10)), ((4, 12), (12,))]
)
def test_a_product_of_unknown_rank(shapes, mode):
    rng = np.random.default_rng(0)
    feeds = {n: rng.normal(0, 90, s).astype(F32) for n, s in zip("ab", shapes, strict=True)}
    assert_fixed(sketch(product, shape=None), feeds, mode)


def test_independent_sites_share_one_if():
    model = sketch(lambda a, b: (product(a, b), product(-a, b)), a=(3, 12), b=(12, 10))
    feeds = opposed(3, 12, 10)
    feeds["a"][0] = 1
    result = assert_fixed(model, feeds, "standard")
    assert op_types(result.model).count("If") == 1
    (warning,) = result.warnings
    assert "OpenCV" in warning and "tract" not in warning
    assert onnx_stable.rewrite(model, no_control_flow=True).warnings == []
    assert onnx_stable.rewrite(result.model).warnings == []


@pytest.mark.parametrize("length", [5, 33, 1100])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("control_flow", [True, False])
def test_a_rising_prefix_sum_of_any_length(length, known, control_flow):
    model = sketch(FORMS["log-cumsum-exp"], shape=(1, length) if known else DYNAMIC)
    x = np.linspace(-300, 300, length, dtype=F32)[None]
    result = rewritten(model, no_control_flow=not control_flow)
    assert control_flow or "If" not in every_op(result.model)
    (got,) = run(result.model, {"x": x})
    np.testing.assert_allclose(got, np.logaddexp.accumulate(x.astype(float), 1), 1e-6, 1e-5)


def anonymous(model):
    """As an optimiser leaves it: no doc_string, and no name that tells who wrote a node."""
    for node in all_nodes(model.graph.node):
        node.doc_string = node.name = ""
    return model


@each_form
def test_a_stable_form_is_known_without_its_marks(form, mode):
    model = onnx.inliner.inline_local_functions(rewritten(sketch(form, shape=DYNAMIC), mode).model)
    assert onnx_stable.rewrite(anonymous(model)).sites == []
    assert onnx_stable.check(model).passed


def test_a_mark_does_not_hide_a_naive_form():
    model = sketch(FORMS["log-sum-exp"], F16)
    mark = rewritten(model).model.graph.node[-1].doc_string
    assert mark
    for node in model.graph.node:
        node.doc_string = mark
    assert_fixed(model, {"x": np.full((1, 6), 10.5, F16)}, "standard")


@pytest.mark.parametrize("opset", [13, 18])
def test_an_empty_axis_that_is_named_at_run_time(opset, mode):
    model = parsed(
        """g (float[n, 5] x, int64[1] axes) => (float[?, ?] y) {
            e = Exp(x) s = ReduceSum(e, axes) y = Log(s)
        }""",
        opset,
    )
    (got,) = run(rewritten(model, mode).model, {"x": np.zeros((0, 5), F32), "axes": np.array([0])})
    assert got.tolist() == [[-np.inf] * 5]


def test_an_if_that_only_looks_at_a_product_does_not_hide_its_log():
    model = parsed("""g (float[4, 12] x, float[12, 10] w) => (float[4, 10] y, float[4, 12] u) {
        p = Softmax(x) m = MatMul(p, w) y = Log(m)
        one = Constant <value_float = 1.0> ()
        a = Abs(m) s = ReduceSum <keepdims = 0> (a) c = Greater(s, one)
        u = If(c) <
            then_branch = t () => (float[4, 12] n) { n = Neg(x) },
            else_branch = e () => (float[4, 12] b) { b = Abs(x) }>
    }""")
    assert [site.rule for site in rewritten(model).sites] == ["log-matmul-exp"]


def test_a_float64_softplus_keeps_its_tail_where_log_runs_in_float32():
    """As it does in OpenCV."""
    model = sketch(FORMS["softplus"], np.float64, shape=[4])
    fixed, feeds = rewritten(model).model, {"x": np.array([-20.0, -17, -5, 3])}
    for at, node in reversed([*enumerate(fixed.graph.node)]):
        if node.op_type == "Log":
            names = [node.input[0], f"narrow{at}", f"wide{at}"]
            fixed.graph.node.insert(at, onnx.helper.make_node("Cast", names[1:2], names[2:], to=11))
            fixed.graph.node.insert(at, onnx.helper.make_node("Cast", names[:1], names[1:2], to=1))
            node.input[0] = names[2]
    got = run(fixed, feeds, optimize=False)
    assert_all_right(got, truth(model, feeds), feeds, rtol=1e-6, atol=0)


def test_an_if_with_open_sizes_is_reshaped_or_openvino_spoils_a_later_concat():
    nodes = rewritten(sketch(product, shape=DYNAMIC)).model.graph.node
    (branch,) = (node for node in nodes if node.op_type == "If")
    readers = {node.op_type for node in nodes if {*node.input} & {*branch.output}}
    assert readers == {"Reshape"}


def test_a_difference_has_one_series_for_which_openvino_has_registers():
    model = rewritten(sketch(lambda a, b: exp(a) - exp(b))).model
    assert op_types(model).count("Div") == 1


CAUSAL = np.where(np.tri(3), 0, -np.inf)
CROWDED = {
    "a gap of exponentials": lambda a, b: exp(a) - exp(b),
    "a gap of sigmoids": lambda a, b: log(sigmoid(a) - sigmoid(b)),
    "a masked sigmoid over an exponential": lambda a, b: (1 - sigmoid(a + CAUSAL)) / exp(a - b),
}


@pytest.mark.parametrize("name", CROWDED)
def test_a_crowded_form_divides_after_a_sign_which_openvino_does_not_fuse(name):
    later, quotients = set(), set()
    for node in rewritten(sketch(CROWDED[name], shape=(3, 3))).model.graph.node:
        if node.op_type == "Sign" or later & {*node.input}:
            later |= {*node.output}
        if node.op_type in ("Div", "Reciprocal"):
            quotients |= {*node.output}
    assert quotients and quotients <= later
