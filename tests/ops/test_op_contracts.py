"""What onnxruntime may ask of the ops: odd shapes, bad nodes, shape inference and threads."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from op_harness import feeds_of, model_of, needs_library, open_session, run

pytestmark = needs_library

ARITY = {"LogSigmoid": 1, "Softplus": 1, "Log1p": 1, "Expm1": 1, "LogSoftmax": 1, "LogSumExp": 1}
ARITY |= {"Erfc": 1, "Erfcx": 1, "LogNdtr": 1}
ARITY |= dict.fromkeys(["LogAddExp", "LogSigmoidGrad", "SigmoidGrad", "WeightedLogSumExp"], 2)
ARITY |= {"SoftmaxGrad": 2, "LogSoftmaxGrad": 2, "LogMatMulExp": 2, "LogMatMulExpGrad": 3}
ARITY |= {"WeightedSoftmax": 2, "LogSoftmaxMatMul": 2}


def ones(*shapes):
    return [np.ones(shape, np.float32) for shape in shapes]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(0, 3, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("op", ARITY)
def test_empty_tensors(op, provider):
    attributes = {"axes": [1]} if "SumExp" in op else {}
    outputs = run(op, *ones(*[(0, 0)] * ARITY[op]), provider=provider, **attributes)
    for y in outputs if isinstance(outputs, list) else [outputs]:
        assert y.shape == ((0, 1) if attributes else (0, 0))


def test_an_empty_row_sums_to_minus_infinity(provider):
    assert run("LogSumExp", *ones((2, 0)), axes=[1], provider=provider).tolist() == [[-np.inf]] * 2


def test_scalars(provider):
    one = np.array(1, np.float32)
    assert run("LogSumExp", one, provider=provider).tolist() == 1
    assert run("LogAddExp", one, one, provider=provider).tolist() == pytest.approx(1 + np.log(2))


@pytest.mark.parametrize("op", ["WeightedLogSumExp", "LogMatMulExpGrad"])
@pytest.mark.parametrize("outputs", [["y"], ["y", ""]])
def test_the_second_output_may_be_left_out(op, outputs, provider):
    shapes = [(4, 4)] * ARITY[op]
    inputs = normal(*shapes)
    alone = run(op, *inputs, outputs=outputs, shapes=shapes, provider=provider)
    np.testing.assert_array_equal(alone, run(op, *inputs, provider=provider)[0])


def test_attributes_meant_for_the_embedded_function_are_ignored():
    (x,) = normal((3, 4))
    noted = run("LogSoftmax", x, axis=0, axes=[1], element_type=1, compute_type=1)
    np.testing.assert_array_equal(noted, run("LogSoftmax", x, axis=0))


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        ("LogSoftmax", [(2, 3)], {"axis": 2}, r"axis 2 is out of range for shape \[2, 3\]"),
        ("LogSoftmax", [(2, 3)], {"axis": -(2**63)}, "out of range"),
        ("LogSoftmax", [()], {}, "out of range"),
        ("LogSoftmax", [(2, 3)], {"axis": 1.0}, "axis must be an integer"),
        ("LogSoftmax", [(2, 3)], {"axis": [0]}, "axis must be an integer"),
        ("LogSumExp", [(2, 3)], {"axes": [0, -3]}, "axis -3 is out of range"),
        ("LogSumExp", [(2, 3)], {"axes": 1}, "axes must be a list of integers"),
        ("LogSumExp", [(2, 3)], {"axes": [1.0]}, "axes must be a list of integers"),
        ("LogSumExp", [(2, 3)], {"keepdims": 2}, "keepdims must be 0 or 1"),
        ("LogSumExp", [(2, 3)], {"keepdims": "no"}, "keepdims must be an integer"),
        ("LogAddExp", [(2, 3), (2,)], {}, r"\[2, 3\] and \[2\] do not broadcast"),
        ("WeightedLogSumExp", [(3,), (0,)], {}, "do not broadcast"),
        ("SoftmaxGrad", [(2, 3), (1, 3)], {}, "must be equal"),
        ("WeightedSoftmax", [(4, 3), (2, 3)], {}, "do not broadcast"),
        ("LogMatMulExp", [(2, 3), (2, 3)], {}, "inner sizes differ"),
        ("LogMatMulExp", [(), (2, 3)], {}, "scalar"),
        ("LogMatMulExp", [(2, 1, 1), (3, 1, 1)], {}, "do not broadcast"),
        ("LogMatMulExpGrad", [(2,), (2, 3), (3,)], {}, "rank 2 or more"),
        ("LogMatMulExpGrad", [(2, 5), (2, 3), (3, 4)], {}, "must be equal"),
    ],
)
def test_a_wrong_attribute_or_shape_is_an_error(
    op, shapes, attributes, message, declared, provider
):
    with pytest.raises(Exception, match=f"onnx_stable.{op}: .*{message}"):
        run(
            op, *ones(*shapes), shapes=shapes if declared else None, provider=provider, **attributes
        )


@pytest.mark.parametrize(
    "inputs",
    [
        [np.ones(2, np.int32)] * 2,
        [np.ones(2, np.float32), np.ones(2, np.float64)],
        ones(2),
        ones(2, 2, 2),
    ],
    ids=["integers", "mixed types", "too few", "too many"],
)
def test_wrong_inputs_are_refused_at_load(inputs):
    with pytest.raises(Exception, match="LogAddExp"):
        open_session(model_of("LogAddExp", inputs))


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "expected"),
    [
        ("LogSigmoid", [["batch", 3]], {}, ["batch", 3]),
        ("LogAddExp", [["n", 1, "k"], ["m", 4]], {}, ["n", "m", 4]),
        ("LogSoftmax", [[2, "classes"]], {"axis": 0}, [2, "classes"]),
        ("LogSumExp", [["n", None, 5]], {"axes": [1]}, ["n", 1, 5]),
        ("WeightedLogSumExp", [["n", 7], [7]], {"axes": [-1], "keepdims": 0}, ["n"]),
        ("LogMatMulExp", [["b", "m", "k"], [6]], {}, ["b", "m"]),
        ("LogMatMulExpGrad", [["b", 2, 4], [2, 3], ["b", 3, 4]], {}, ["b", 2, 3]),
    ],
)
def test_shape_inference(op, shapes, attributes, expected):
    session = open_session(model_of(op, ones(*[1] * len(shapes)), shapes=shapes, **attributes))
    assert session.get_outputs()[0].shape == expected


@pytest.mark.parametrize(
    ("a", "b"), [("[]", "[3]"), ("[?, 3]", "[3]"), ("[n, 3]", "[m, 3]"), ("[2, ?]", "[?]")]
)
def test_shape_inference_never_guesses(a, b):
    """onnxruntime folds Shape of an inferred shape, so a wrong guess would give a wrong answer."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "onnx_stable": 1]>'
        f"g (float{a} x0, float{b} x1) => (int64[] y) "
        "{ z = onnx_stable.LogAddExp(x0, x1) y = Shape(z) }"
    )
    inputs = ones((2, 3), (1, 3) if "m" in b else 3)
    assert open_session(model).run(None, feeds_of(inputs))[0].tolist() == [2, 3]


@pytest.mark.parametrize("offset", [0, 1, -1])
@pytest.mark.parametrize("op", ARITY)
def test_an_output_may_be_bound_over_an_input(op, offset):
    inputs = [x * np.float32(20) for x in normal(*[(70, 70)] * ARITY[op])]
    session = open_session(model_of(op, inputs, **({"axes": [0]} if "SumExp" in op else {})))
    expected = session.run(None, feeds_of(inputs))
    for under, over in itertools.product(range(len(inputs)), range(len(expected))):
        memory, binding = np.zeros(70 * 70 + 2, np.float32), session.io_binding()
        memory[1:-1] = inputs[under].ravel()
        for at, x in enumerate(inputs):
            binding.bind_cpu_input(f"x{at}", memory[1:-1].reshape(x.shape) if at == under else x)
        result = memory[1 + offset :][: expected[over].size].reshape(expected[over].shape)
        binding.bind_ortvalue_output(f"y{over}", ort.OrtValue.ortvalue_from_numpy(result))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(result, expected[over])


LARGE = [
    ("LogSigmoid", [(300_001,)], {}),
    ("LogSigmoidGrad", [(300, 1), (1001,)], {}),
    ("LogSoftmax", [(700, 300)], {}),
    ("LogSoftmax", [(30_000, 10)], {}),
    ("LogSoftmax", [(2, 300_001)], {}),
    ("LogSoftmax", [(9, 70_001)], {}),
    ("LogSoftmax", [(3000, 100)], {"axis": 0}),
    ("LogSumExp", [(70, 60, 50)], {"axes": [0, 2]}),
    ("WeightedLogSumExp", [(500, 600), (600,)], {}),
    ("LogSoftmaxGrad", [(4, 21, 3000)] * 2, {"axis": 1}),
    ("WeightedSoftmax", [(500, 600), (600,)], {"axes": [1]}),
    ("LogSoftmaxMatMul", [(2, 200, 40), (2, 40, 300)], {}),
    ("LogMatMulExp", [(30_000, 4), (4, 4)], {}),
    ("LogMatMulExp", [(2, 200, 40), (2, 40, 300)], {}),
    ("LogMatMulExpGrad", [(200, 300), (200, 40), (40, 300)], {}),
]


@pytest.mark.parametrize(("op", "shapes", "attributes"), LARGE)
def test_threads_and_concurrent_runs_give_the_same_bits(op, shapes, attributes, provider):
    inputs = normal(*shapes)
    model = model_of(op, inputs, **attributes)
    feeds = [feeds_of([x + np.float32(i) for x in inputs]) for i in range(4)]

    def bits(session, feed):
        return [y.tobytes() for y in session.run(None, feed)]

    alone, shared = open_session(model, provider), open_session(model, provider, threads=3)
    expected = [bits(alone, feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda feed: bits(shared, feed), feeds * 2)) == expected * 2
