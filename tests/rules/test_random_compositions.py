"""Seeded random graphs: no value that was right becomes wrong, and the other promises hold.

ONNX_STABLE_TEST_SCALE=100 runs a hundred times as many.
"""

import functools
import os

import numpy as np
import pytest
from harness import describe, is_right, rewritten, session, stepper
from sketch import F16, F32, F64, Graph, exp, log, op, sigmoid, softmax, tanh
from truth import rounding_noise, truth

import onnx_stable

COUNT = 100 * int(os.environ.get("ONNX_STABLE_TEST_SCALE", "1"))
SIZE = 3

CAUSAL = np.where(np.tri(SIZE), 0, -np.inf)


def normal_cdf(x):
    # onnxruntime has no Erf in float64.
    return sigmoid(x) if x.graph.dtype == F64 else 0.5 * (1 + op.Erf(x * 0.75))


SOURCES = [
    lambda x: exp(x),
    lambda x: exp(x),
    lambda x: exp(-x),
    lambda x: exp(x * 2),
    lambda x: exp(x - x.max()),
    lambda x: exp(x + CAUSAL),
    lambda x: softmax(op.Where(CAUSAL == 0, x, -1e4)),
    lambda x: sigmoid(x),
    lambda x: 1 - sigmoid(x),
    lambda x: softmax(x),
    lambda x: softmax(x, 0),
    lambda x: 1 - tanh(x) ** 2,
    lambda x: log(1 + exp(x)),
    lambda x: normal_cdf(x),
    lambda x: 1 - normal_cdf(x),
    lambda x: x,
    lambda x: op.Abs(x),
]
UNARY = [
    lambda a: -a,
    lambda a: 1 - a,
    lambda a: a - 1,
    lambda a: 1 + a,
    lambda a: a + 1e-3,
    lambda a: a * 0.5,
    lambda a: a * -3,
    lambda a: op.Abs(a),
    lambda a: op.Sqrt(a),
    lambda a: op.Reciprocal(a),
    lambda a: a**2,
    lambda a: a**-0.5,
    lambda a: a**3,
    lambda a: a**5,
    lambda a: a.T,
    lambda a: a / a.sum(),
    lambda a: a / (1 + a),
    lambda a: a * log(a),
    lambda a: log(a),
    lambda a: op.Relu(a),
    lambda a: op.Clip(a * -3, -1, 1) if a.graph.opset > 11 else op.Min(a * -3, 1),
    lambda a: a * (a > 0.25).cast(a.graph.dtype),
    lambda a: op.Gather(a, [2, 0, 0], axis=1),
    lambda a: op.Gather(op.Concat(a, a * 2, axis=0), [5, 0, 4]),
    lambda a: op.Reshape(op.Reshape(a, [-1]), [SIZE, SIZE]),
]
# Each with the first opset that has it. They are broadcast back to a square afterwards.
REDUCTIONS = [
    (7, lambda a: a.sum()),
    (7, lambda a: a.sum(0, keep=False)),
    (7, lambda a: a.sum(1, keep=False).unsqueeze(1)),
    (7, lambda a: a.sum(None)),
    (7, lambda a: a.mean()),
    (7, lambda a: a.max()),
    (7, lambda a: a.reduce("ReduceMin", 0)),
    (7, lambda a: a.reduce("ReduceProd")),
    (14, lambda a: op.CumSum(a, np.int64(1))),
    (14, lambda a: op.CumSum(a, np.int64(0), exclusive=1, reverse=1)),
    (11, lambda a: op.Pad(op.Slice(a, [1], [SIZE], [1]), [0, 1, 0, 0])),
    (14, lambda a: op.Trilu(a)),
]
BINARY = [
    *[lambda a, b: a * b, lambda a, b: a / b, lambda a, b: a + b] * 3,
    lambda a, b: a - b,
    lambda a, b: a @ b,
    lambda a, b: a / (a + b),
    lambda a, b: op.Sum(a, b, a),
    lambda a, b: op.Max(a, b),
    lambda a, b: op.Min(a, b),
    lambda a, b: op.Where(np.eye(SIZE, dtype=bool), a, b),
    lambda a, b: log(a) - log(b),
    # One value with two readers that meet again.
    lambda a, b: a @ (b / a).T,
    lambda a, b: op.Expand(a.sum() * (b / a).sum(), [SIZE] * 2),
    lambda a, b: a * b - b * a.T,
    lambda a, b: log(a) - log(a + b * 1e-6),
    lambda a, b: a * b / (a * b).sum(),
]


def random_model(rng):
    dtype = rng.choice([F32] * 5 + [F64] + [F16] * 2)
    graph = Graph(dtype, int(rng.choice([9, 11, 13, 17, 18, 21])))
    shape = [SIZE, SIZE] if rng.random() < 0.5 else ["rows", "columns"]
    inputs = [graph.input(name, shape) for name in "xyz"]

    def pick(options):
        return options[rng.integers(len(options))]

    pool = [pick(SOURCES)(pick(inputs)) for _ in range(3)]
    for _ in range(rng.integers(1, 6)):
        recent, kind = pool[-1] if rng.random() < 0.7 else pick(pool), rng.random()
        if kind < 0.35:
            pool.append(pick(UNARY)(recent))
        elif kind < 0.55:
            reduced = pick([make for first, make in REDUCTIONS if first <= graph.opset])(recent)
            combine = pick([op.Mul, op.Div, op.Add, None])
            pool.append(combine(pick(pool), reduced) if combine else op.Expand(reduced, [SIZE] * 2))
        else:
            pool.append(pick(BINARY)(recent, pick(pool)))
    outputs = [log(pool[-1])] if rng.random() < 0.6 else [pool[-1]]
    if rng.random() < 0.3 and (also := pick(pool[:-1])) not in inputs:
        outputs.append(also)
    return graph.model(*outputs), dtype


def random_feeds(rng, dtype):
    limits = np.finfo(dtype)
    edge = np.log(float(limits.max))
    special = [
        0,
        0,
        1,
        -1,
        -np.inf,
        -np.inf,
        np.inf,
        limits.max,
        limits.min,
        limits.smallest_subnormal,
    ]
    for spread, share in ((2, 0.0), (edge / 4, 0.05), (edge, 0.05), (2, 0.3), (None, 0.1)):
        feeds = {}
        for name in "xyz":
            values = rng.normal(size=(SIZE, SIZE)) * (spread or 1)
            if spread is None:
                values = np.ldexp(
                    values / 8, rng.integers(limits.minexp, limits.maxexp, values.shape)
                )
            chosen = rng.random(values.shape) < share
            feeds[name] = np.where(chosen, rng.choice(special, values.shape), values).astype(dtype)
        yield feeds


def random_rewrite(seed):
    """Draws again until the model has a site."""
    rng = np.random.default_rng(seed)
    mode = "custom" if seed % 2 else "standard"
    # The promises that need no run take two more rewrites, so a long run samples them.
    rewrite = rewritten if seed < 100 or seed % 25 < 2 else onnx_stable.rewrite
    while True:
        model, dtype = random_model(rng)
        result = rewrite(model, mode, enable=["all"] if seed % 3 == 0 else [])
        if result.sites:
            return model, result, mode, dtype, rng


def whole(model, **options):
    return functools.partial(session(model, **options).run, None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(COUNT))
def test_no_right_value_becomes_wrong(seed):
    assert_no_worse(seed, *random_rewrite(seed))


# A seed, and which of its draws a rewrite once made worse.
ONCE_HARMED = {
    "a product less its mirror image": {5099: 1, 9897: 1, 10981: 1, 16179: 1, 24609: 2},
    "the same, before a float16 site or beside its probability": {78: 3, 8471: 1},
    "float16 squares that a scaled form reads": {11754: 1},
    "a mask that a Softmax operator had taken out": {648: 1, 20794: 1},
    "the least of masked terms": {23493: 1, 47386: 1},
    "a negative number under a mask": {5104: 1},
    "a share of softmaxes that is broadcast": {18509: 1},
    "a probability that is weighted before it is shared": {6377: 2},
    "a sum of two logarithms of increments": {6469: 1, 16270: 1},
    "a float16 quotient that is left alone after a site": {6624: 1},
    "a term that is added back or divided out": {11156: 1, 45855: 1},
    "two logarithms that nearly cancel": {12643: 3, 19382: 1, 29568: 1, 39035: 1},
    "a NaN that the original drops": {11667: 1, 11932: 1, 15107: 1, 21193: 2, 33180: 1, 42963: 1},
    "a maximum or a clamp that the CPU kept in float32": {8323: 1, 37482: 3},
    "the largest weight, with no room for a rounding": {22390: 1, 32724: 2},
    "the cube of a quotient that cancels": {34055: 2},
    "a site that another rule takes up once a tile hides its exponential": {11925: 1},
    "a complement of a complement, over its own product": {27598: 1},
    "one less a share, beside an infinite term": {2854: 1},
    "shares of 0 beside one that is lost or infinite": {2834: 1, 37485: 1, 46350: 1},
    "a float16 divisor that is left alone, and that a later site reads too": {37295: 1},
    "a probability that is held, and that another site would make exact": {14670: 1},
    "a large float16 site that a maximum reads": {13034: 1},
    "a plain weight that is infinite, under a mask that is carried apart": {26651: 1},
    "a float16 site that is held, and that a later reader would compute in float32": {39920: 1},
    "exponents that cancel, and take their shape with them": {24486: 1},
    "the inverse root of a 0 that a guard had made negative": {34777: 1},
    "an expm1 that two rounds both write, and a third would mend again": {20676: 1},
    "a shifted exponent that is exact on one side of a matrix product only": {38871: 1},
    "a maximum that passes over the NaN of a float16 difference": {32819: 2},
    "a float16 difference on both sides of a quotient": {3184: 1},
    "infinite odds, beside a shifted exponential": {1637: 1},
}


@pytest.mark.parametrize("opts_in", [False, True])
@pytest.mark.parametrize(
    ("seed", "draws"), [x for kind in ONCE_HARMED.values() for x in kind.items()]
)
def test_a_model_that_was_once_made_worse(seed, draws, opts_in):
    rng, mode = np.random.default_rng(seed), "custom" if seed % 2 else "standard"
    for _ in range(draws):
        model, dtype = random_model(rng)
    result = rewritten(model, mode, enable=["all"] if opts_in else [])
    assert result.sites or result.skipped
    assert_no_worse(seed, model, result, mode, dtype, rng)


def test_a_site_that_no_output_needs_is_not_a_reason_to_touch_the_model():
    """onnxruntime's optimiser overflows on this model, whether it is rewritten or not."""
    rng = np.random.default_rng(958)
    random_model(rng)
    model, _ = random_model(rng)
    assert {"Exp", "Log"} <= {node.op_type for node in model.graph.node}
    assert rewritten(model).sites == []


def assert_no_worse(seed, model, result, mode, dtype, rng):
    library = mode == "custom" and seed % 4 == 1
    original, fixed = whole(model, optimize=False), whole(result.model, library=library)
    pairs = [(original, fixed)]
    if dtype == F16:  # the CPU keeps chains in float32, where a GPU stores each value
        pairs.append((stepper(model).run, stepper(result.model, library).run))
    for feeds in random_feeds(rng, dtype):
        judge = Judge(model, feeds, dtype)
        for before, after in pairs:
            judge.assert_no_worse(before(feeds), after(feeds))


class Judge:
    """Asks mpmath only if the two models disagree."""

    def __init__(self, model, feeds, dtype):
        self.feeds, self.eps = feeds, float(np.finfo(dtype).eps)
        self.truth = functools.cache(lambda: truth(model, feeds))
        self.noise = functools.cache(lambda: rounding_noise(model, feeds, self.eps))

    def assert_no_worse(self, before, after):
        for position, (old, new) in enumerate(zip(before, after, strict=True)):
            assert (old.shape, old.dtype) == (new.shape, new.dtype)
            with np.errstate(all="ignore"):
                if (np.isnan(old) | np.isclose(new, old, rtol=2 * self.eps, atol=0)).all():
                    continue
            want = self.truth()[position]
            wrong = is_right(old, want) & ~is_right(new, want)
            if wrong.any():
                # Where single roundings move the original as far, it was right by luck.
                noise = self.noise()[position]
                has_no_digits = noise >= np.maximum(np.abs(want), float(np.finfo(new.dtype).max))
                wrong &= ~is_right(new, want, slack=noise) & ~has_no_digits
            assert not wrong.any(), describe(np.argwhere(wrong), new, want, self.feeds)


ONCE_FAILED = {
    "a share of what is all error": 107154,
    "plateaus that cancel in a matrix product": 104367,
    "a weight that a matrix product divides out": 113627,
    "the logarithm of a share or its floor, which is exactly 0": 100348,
    "a factor that all addends share": 92328,
    "an exponent in the thousands, beside a mask": 104336,
    "a vast weight beside a vast exponent": 105396,
    "a product that underflows, below the line in a mean": 106159,
    "a difference of two logarithms, as a weight": 100575,
    "an increment that a site rounds anew": 104823,
    "a float16 product less itself": 103001,
    "a product of vast exponentials": 100662,
    "the same, as a factor": 108842,
    "a softmax of squares, whose exponents overflow": 104821,
    "vast weights beside vast exponents, in a sum": 96238,
    "the same, in a prefix sum": 108349,
    "divisors of both signs under a mask": 100001,
    "a comparison with a weight that has overflowed": 109670,
    "a sum with a root, which cannot cancel": 108235,
    "a logarithm beside a product less its mirror image": 106867,
    "a tiny exponent beside the two sigmoids of a slope": 109802,
    "a share of a shifted exponential times a tail": 117337,
    "a tail over itself plus a shifted exponential": 117603,
    "a float16 inverse root of sigmoids": 117350,
    "a logarithm of exactly 0 that a huge factor reads": 120578,
    "a sum that cancels to 0, of terms that can cancel too": 120386,
    "a share of tails that are weighted by logarithms": 123715,
    "a guard beside a masked matrix product of shifted exponentials": 121433,
    "a guard beside a product of them": 121772,
    "the logarithm of a softplus that is held": 125963,
    "a maximum over the exponential that wins it": 125494,
    "a quotient by itself, which cannot cancel in a sum": 126289,
    "an increment that takes from a probability": 126442,
    "the least of a sum with a triangle of sizes": 127611,
    "a divisor that a mask makes 0, inside a sum": 125435,
    "a matrix product whose one term is all but 1": 129102,
    "the complement of a float16 complement": 130566,
    "a factor that leaves the odds of a share": 129850,
    "a leading share behind a switch": 130167,
    "the square of a leading share": 131159,
    "a float16 quotient by itself, which is 1 for a later round too": 133320,
}


@pytest.mark.parametrize("name", ONCE_FAILED)
def test_a_model_whose_rewrite_once_failed_verification(name):
    seed = ONCE_FAILED[name]
    rng, mode = np.random.default_rng(seed), "custom" if seed % 2 else "standard"
    while not onnx_stable.rewrite(model := random_model(rng)[0], mode).sites:
        pass
    verification = onnx_stable.rewrite(model, mode, verify=True).verification
    assert not verification.model.failures
    assert [site.verdict for site in verification.sites if site.verdict == "failed"] == []
