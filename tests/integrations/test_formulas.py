"""The bounds that docs/integrations.md states, against mpmath. These need no PyTorch."""

import functools
import math

import mpmath as mp
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_stable
from onnx_stable._graph.graph import Graph
from onnx_stable._run.runtime import Runtime, is_installed
from onnx_stable._torch import formulas

INF, NAN = math.inf, math.nan
BOUNDS = {"lgamma": 6, "digamma": 8, "erfinv": 6, "ndtri": 6, "gammainc": 48}
WORST_KNOWN = [0.54147249, -6.7850151, -0.69471246]  # of lgamma and digamma, among three million
PLACES = [
    ("cpu", "float32"),
    pytest.param("cpu", "float64", marks=pytest.mark.slow),
    *(
        pytest.param(name, "float32", marks=pytest.mark.slow)
        for name in ("openvino", "tract", "opencv")
    ),
]


def model_of(name, dtype, size):
    nodes = []

    def emit(op, *inputs, **attributes):
        names = [
            each if isinstance(each, str) else emit("Constant", value=numpy_helper.from_array(each))
            for each in inputs
        ]
        nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    names = "ax" if name == "gammainc" else "x"
    y = getattr(formulas, name)(*(formulas.Operand(each, dtype, emit) for each in names))
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    *inputs, output = (helper.make_tensor_value_info(n, kind, [size]) for n in (*names, y.value))
    graph = helper.make_graph(nodes, name, inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model


def feeds_of(*columns):
    return dict(zip("ax"[-len(columns) :], columns, strict=True))


def computed(name, runtime, *columns):
    if not is_installed(runtime):
        pytest.skip(f"{runtime} is not installed")
    model = model_of(name, columns[0].dtype.name, len(columns[0]))
    session = Runtime.named(runtime, Graph(model)).session(model)
    return session.run(feeds_of(*columns))[0].ravel()


def around(centres, dtype):
    """At every distance, on both sides."""
    steps = 2.0 ** -np.arange(1, np.finfo(dtype).nmant + 2)
    return np.outer(centres, [1, *(1 + steps), *(1 - steps)]).ravel()


@functools.cache
def arguments(name, dtype, density=1):
    """Every exponent, and more where the pieces meet and where the function is 0."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.repeat(np.arange(info.minexp, info.maxexp), density)
    sizes = np.ldexp(random.uniform(1, 1.99, exponents.size), exponents)
    count = 600 * density
    if name == "gammainc":
        a = np.concatenate([sizes[sizes < 1], 2 ** random.uniform(-4, 17, count), [8] * 20])
        x = np.abs(a + np.sqrt(a + 1) * random.normal(0, 4, a.size))
        a, x = np.append(a, 2 ** random.uniform(-8, 5, sizes.size)), np.append(x, sizes)
        return a.astype(dtype), x.astype(dtype)
    if name in ("lgamma", "digamma"):
        centres = [0.5, 1, 2, 8, 1.4616321449683623, -0.5, -1, -2.4570247382208, -8, -0.504083]
        x = [sizes, -sizes, random.uniform(-20, 20, count), random.uniform(-3, 3, count)]
        x = np.concatenate([*x, around(centres, dtype), WORST_KNOWN]).astype(dtype)
        return (x[(x > 0) | (x != np.rint(x))],)
    x = [sizes[sizes < 1], 1 - sizes[sizes < 1], random.uniform(0, 1, count)]
    x = np.concatenate([*x, around([0.5, 0.999034, 0.000483], dtype)]).astype(dtype)
    x = x[(x > 0) & (x < 1)]
    return (x * random.choice([-1, 1], x.size).astype(dtype) if name == "erfinv" else x,)


def true_ndtri(p):
    if p > 0.5:
        return -true_ndtri(1 - p)
    if p > 1e-3:
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)
    return mp.findroot(lambda z: mp.log(mp.ncdf(z) / p), -mp.sqrt(-2 * mp.log(p)))


def true_gammainc(a, x):
    if x > 10 * a + 1000:  # the rest is below 1e-300
        return mp.mpf(1)
    first = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1))
    return first * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


TRUE = {
    "lgamma": lambda x: mp.loggamma(x).real,
    "digamma": mp.digamma,
    "erfinv": mp.erfinv,
    "ndtri": true_ndtri,
    "gammainc": true_gammainc,
}


@functools.cache
def truths(name, dtype, density=1):
    """The true values, and the unit in which each one's bound is stated."""
    info = np.finfo(dtype)

    def unit(size):
        return max(mp.ldexp(1, mp.frexp(size)[1] - info.nmant - 1) if size else 0, least)

    least, found = float(info.smallest_subnormal), []
    with mp.workprec(120):
        for row in zip(*arguments(name, dtype, density), strict=True):
            *_, x = given = [mp.mpf(float(each)) for each in row]
            true = TRUE[name](*given)
            if name == "gammainc":
                found.append((true, unit(true) * (1 - mp.log(true) / 8)))
            elif name in ("lgamma", "digamma") and x < 0:  # among their zeros
                found.append((true, unit(max(abs(true), abs(TRUE[name](1 - x)), 1))))
            else:
                found.append((true, unit(true)))
    return found


def worst_error(name, runtime, dtype, density=1):
    columns, info = arguments(name, dtype, density), np.finfo(dtype)
    results = computed(name, runtime, *columns).tolist()
    errors = []
    for got, (true, unit) in zip(results, truths(name, dtype, density), strict=True):
        is_beyond = abs(true) > float(info.max) and got == INF * mp.sign(true)
        is_flushed = abs(got - true) < float(info.smallest_normal) > abs(true) / 128
        errors.append(0 if is_beyond or is_flushed else float(abs(got - true) / unit))
    at = np.argmax(errors)  # a NaN wins
    return errors[at], [each[at] for each in columns]


@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.parametrize(("runtime", "dtype"), PLACES)
def test_the_bound_holds_over_every_exponent(name, runtime, dtype):
    error, where = worst_error(name, runtime, dtype)
    assert error <= BOUNDS[name], where


EDGES = {
    "lgamma": {0: INF, 1: 0, 2: 0, -1: INF, -7: INF, -3e38: INF, INF: INF, -INF: INF, NAN: NAN},
    "digamma": {0: -INF, -1: NAN, -7: NAN, -3e38: NAN, INF: INF, -INF: NAN, NAN: NAN},
    "erfinv": {0: 0, 1: INF, -1: -INF, 1.5: NAN, -3e38: NAN, INF: NAN, -INF: NAN, NAN: NAN},
    "ndtri": {0: -INF, 0.5: 0, 1: INF, -0.1: NAN, 1.5: NAN, INF: NAN, -INF: NAN, NAN: NAN},
    "gammainc": {
        **dict.fromkeys([(2, 0), (20, 0), (INF, 2), (3e38, 1), (3e38, 2e38)], 0),
        **dict.fromkeys([(2, INF), (20, INF), (2, 3e38), (1e30, 2e30), (0, 2000)], 1),
        **dict.fromkeys([(0, 0), (INF, INF), (-1, 1), (1, -1), (NAN, 1), (1, NAN)], NAN),
    },
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize(("runtime", "dtype"), PLACES)
def test_poles_ends_and_nan(name, runtime, dtype):
    cases = {x: y for x, y in EDGES[name].items() if dtype == "float32" or x != -3e38}
    columns = np.array(list(cases), dtype).reshape(len(cases), -1).T.copy()
    np.testing.assert_array_equal(computed(name, runtime, *columns), list(cases.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS)
def test_no_command_finds_fault_with_them(name):
    columns = arguments(name, "float32")
    fits = np.abs(columns[-1]) < (4e36 if name == "lgamma" else INF)  # the result, in float32
    feeds = feeds_of(*(each[fits] for each in columns))
    model = model_of(name, "float32", feeds["x"].size)
    assert not onnx_stable.rewrite(model).sites
    assert not onnx_stable.check(model).findings
    assert not onnx_stable.check(model, inputs=feeds).findings
    assert onnx_stable.diff(model, inputs=feeds).passed
    repaired = onnx_stable.repair(model, feeds)
    assert repaired.passed and not repaired.changes
