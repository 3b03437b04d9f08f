"""A running product in a Loop or a Scan is fixed as its unrolled twin is."""

import numpy as np
import pytest
from harness import assert_fixed, is_right, rewritten, run
from onnx import helper
from sketch import F32, F64, Graph, Tensor, exp, log, op, parsed, sigmoid, softmax
from truth import truth

STEPS, SIZE = 48, 3


def looped(kind, step, starts, finish, dtype=F32, steps=STEPS):
    """`step` maps the states, a row of x, and w to the new states, and then what to stack."""
    graph = Graph(dtype)
    x, w = graph.input("x", [steps, SIZE]), graph.input("w", [SIZE, SIZE])
    first = starts(op.Gather(w, np.int64(0)))
    count = len(first)
    if kind == "unrolled":
        states, stacked = first, []
        for index in range(steps):
            results = step(*states, op.Gather(x, np.int64(index)), w)
            states, stacked = results[:count], [*stacked, results[count:]]
        columns = zip(*stacked, strict=True)
        stacks = [op.Concat(*(each.unsqueeze(0) for each in rows), axis=0) for rows in columns]
        return graph.model(finish(*states, *stacks))

    def declared(name, element=None, shape=(SIZE,)):
        element = element or helper.np_dtype_to_tensor_dtype(graph.dtype)
        return helper.make_tensor_value_info(name, element, shape)

    before = len(graph.nodes)
    inputs = [declared(f"state{position}") for position in range(count)]
    row = op.Gather(x, Tensor(graph, "i")) if kind == "Loop" else Tensor(graph, "row")
    results = step(*(Tensor(graph, each.name) for each in inputs), row, w)
    outputs = [declared(op.Identity(each).name, shape=None) for each in results]
    if kind == "Loop":
        inputs = [declared("i", 7, []), declared("go", 9, []), *inputs]
        outputs.insert(0, declared(op.Identity(Tensor(graph, "go")).name, 9, []))
        operands, settings = [np.int64(steps), None, *first], {}
    else:
        inputs.append(declared("row"))
        operands, settings = [*first, x], {"num_scan_inputs": 1}
    body = helper.make_graph(graph.nodes[before:], "step", inputs, outputs)
    graph.nodes[before:] = [None] * len(body.node)  # so that names stay unique
    ends = graph.node(kind, operands, len(results), body=body, **settings)
    result = finish(*(ends if len(results) > 1 else [ends]))
    graph.nodes = [node for node in graph.nodes if node is not None]
    return graph.model(result)


def alone(start):
    return [start]


# The step, the initial states, what follows, and the mean of x.
RECURRENCES = {
    "hmm": (lambda a, x, w: [(a @ w) * op.Abs(x)], alone, lambda a: log(a.sum()), 0.01),
    "hmm that grows": (lambda a, x, w: [(a @ w) * x], alone, lambda a: log(a.sum()), 100),
    "crf": (
        lambda a, x, w: [(a @ exp(w)) * exp(x)],
        lambda start: [exp(start)],
        lambda a: log(a.sum()),
        5,
    ),
    "forward by broadcasting": (
        lambda a, x, w: [(a.unsqueeze(1) * softmax(w)).sum(0, keep=False) * sigmoid(x)],
        lambda start: [softmax(start)],
        lambda a: a.reduce("ReduceLogSum"),
        -6,
    ),
    "viterbi": (
        lambda a, x, w: [(a.unsqueeze(1) * softmax(w)).max(0, keep=False) * sigmoid(x)],
        lambda start: [softmax(start)],
        lambda a: log(a.max()),
        -6,
    ),
    "survival": (lambda p, x, w: [p * (1 - sigmoid(x))], alone, log, 20),
    "signed factors": (lambda p, x, w: [p * x], alone, lambda p: log(op.Abs(p)), -0.01),
    "divided": (lambda p, x, w: [p / x], alone, log, 50),
    "sum of exponentials": (lambda s, x, w: [s + exp(x)], lambda start: [exp(start)], log, 200),
    "log in each step": (
        lambda p, x, w: [p * sigmoid(x), log(p)],
        alone,
        lambda p, logs: logs,
        -9,
    ),
    "log of the stack": (
        lambda p, x, w: [p * sigmoid(x)] * 2,
        alone,
        lambda p, stack: log(stack),
        -9,
    ),
    "two states that mix": (
        lambda a, b, x, w: [(a * 0.75 + b * 0.5) * x, (a * 0.25 + b * 0.5) * x * x],
        lambda start: [start, start * 2],
        lambda a, b: log(a + b),
        0.01,
    ),
    "weighted average": (
        lambda n, d, x, w: [n * 0.5 + exp(x) * op.Cos(x * 0.001), d * 0.5 + exp(x)],
        lambda start: [start, start],
        lambda n, d: n / d,
        100,
    ),
}


def feeds_for(mean, dtype=F32, steps=STEPS):
    rng = np.random.default_rng(0)
    x, w = mean * rng.uniform(0.5, 1.5, (steps, SIZE)), rng.uniform(0.1, 0.6, (SIZE, SIZE))
    return {"x": x.astype(dtype), "w": w.astype(dtype)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Loop", "Scan"])
@pytest.mark.parametrize("name", RECURRENCES)
def test_it_is_fixed(name, kind, mode):
    *parts, mean = RECURRENCES[name]
    assert_fixed(looped(kind, *parts), feeds_for(mean), mode, like=looped("unrolled", *parts))


def test_in_float64(mode):
    *parts, _ = RECURRENCES["hmm"]
    like = looped("unrolled", *parts, F64)
    assert_fixed(looped("Loop", *parts, F64), feeds_for(1e-9, F64), mode, like=like)


PADDED = {
    "a filter": (lambda a, x, w: [(a @ w) * exp(x)], alone, lambda a: a / a.sum()),
    "gates": (lambda a, x, w: [a * sigmoid(x)], alone, lambda a: log(a) - log(a.sum())),
    "a softmax": (lambda a, x, w: [a * sigmoid(x)], alone, lambda a: softmax(log(a))),
    "two states": (
        lambda n, d, x, w: [n * exp(x) * 3, d * exp(x)],
        lambda start: [start, start],
        lambda n, d: log(n) - log(d),
    ),
}


@pytest.mark.parametrize("name", PADDED)
def test_a_masked_step_gives_no_wrong_number(name, mode):
    fixed = rewritten(looped("Scan", *PADDED[name], steps=3), mode).model
    rng = np.random.default_rng(0)
    feeds = {
        "x": rng.normal(-60, 1, (3, 3)).astype(F32),
        "w": rng.uniform(1, 50, (3, 3)).astype(F32),
    }
    unrolled = looped("unrolled", *PADDED[name], steps=3)
    assert is_right(run(fixed, feeds)[0], truth(unrolled, feeds)[0], rtol=1e-4).all()
    feeds["x"][1] = -1e9
    assert np.isnan(run(fixed, feeds)[0]).all()


def test_an_impossible_observation_stays_impossible():
    *parts, mean = RECURRENCES["hmm"]
    feeds = feeds_for(mean)
    feeds["x"][5] = 0
    assert run(rewritten(looped("Loop", *parts)).model, feeds) == [-np.inf]


def test_with_no_iteration_the_initial_state_comes_out():
    *parts, mean = RECURRENCES["hmm"]
    feeds = feeds_for(mean, steps=0)
    (got,) = run(rewritten(looped("Loop", *parts, steps=0)).model, feeds)
    assert got == pytest.approx(np.log(feeds["w"][0].sum(dtype=F64)), abs=1e-6)


def _online_log_sum_exp(peak, total, x, w):
    higher = op.Max(peak, x)
    return [higher, total * exp(peak - higher) + exp(x - higher)]


HEALTHY = {
    "no logarithm": (lambda a, x, w: [(a @ w) * x], alone, lambda a: a.sum()),
    "rescaled in each step": (lambda a, x, w: [(a @ w) * x / a.sum()], alone, log),
    "gated": (lambda h, x, w: [h * 0.9 + x], alone, log),
    "recurrent network": (lambda h, x, w: [op.Relu(h @ w + x) + 1], alone, log),
    "bias correction": (lambda p, x, w: [p * 0.9], alone, lambda p: 1 / (1 - p)),
    "online softmax": (_online_log_sum_exp, lambda s: [s, s], lambda m, total: m + log(total)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_state_that_stays_in_range_is_left(name):
    assert rewritten(looped("Scan", *HEALTHY[name])).sites == []


def test_sites_of_two_kinds_share_one_carried_state():
    model = parsed("""g (float[3] x, float[3] m) => (float[3] a, float[3] b, float[3] l) {
        p = Sigmoid(x)
        one = Constant<value = float {1}>()
        last, products = Scan(one, p) <num_scan_inputs = 1, body =
            step (float state, float factor) => (float next, float out) {
                next = Mul(state, factor) out = Identity(next) }>
        l = Log(products) e = Exp(l) t = Mul(m, e) total = ReduceSum(t) a = Div(t, total)
        b = Log(a)
    }""")
    feeds = {"x": np.array([-200, 0, 0], np.float32), "m": np.ones(3, np.float32)}
    shares, _, _ = run(rewritten(model).model, feeds)
    np.testing.assert_allclose(shares, np.array([4, 2, 1]) / 7, rtol=1e-4)
