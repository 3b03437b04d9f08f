"""Half-precision range, judged with every intermediate really stored in float16."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_fixed, assert_kept, rewritten, run_node_by_node
from sketch import F16, F32, exp, log, op, op_types, sigmoid, sketch, softmax, tanh

import onnx_stable

X = np.array(
    [[0.5, -1, 2, 0.25, -3, 1], [300, -280, 20, 5, -1, 400], [120, 130, -125, 110, -128, 100]], F16
)
WEIGHTS = np.random.default_rng(0).normal(size=(6, 6))


def layer_norm(x, square=lambda d: d**2):
    return (x - x.mean()) / op.Sqrt(square(x - x.mean()).mean() + 1e-5)


def as_jax_writes_it(x):
    centred = x - x.sum(keep=False).unsqueeze(1) / 6
    variance = (centred * centred).sum(keep=False).unsqueeze(1) / 6
    return centred * (variance + 1e-5) ** -0.5


def gelu_gradient(x, g):
    t = tanh(0.8 * (x + 0.044715 * x**3))
    return g * 0.5 * (1 + t) + g * 0.5 * x * (1 - t * t) * 0.8 * (1 + 0.134145 * x * x)


def gelu(x):
    return 0.5 * x * (1 + tanh(0.8 * (x + 0.044715 * x**3)))


def length(x):
    return op.Sqrt((x * x).sum())


abs_ = op.Abs
REGIONS = {
    "layer norm": lambda x: layer_norm(x),
    "layer norm by Mul": lambda x: layer_norm(x, lambda d: d * d),
    "layer norm by sums": as_jax_writes_it,
    "rms norm": lambda x: x * op.Reciprocal(op.Sqrt((x**2).mean() + 1e-6)) * WEIGHTS[0],
    "l2 norm": lambda x: op.Sqrt((x * x).sum()),
    "l2 normalise": lambda x: (
        x / op.Expand(op.Clip(op.Sqrt(x.reduce("ReduceSumSquare")), 1e-4), [3, 6])
    ),
    "cosine": lambda x: x * op.Max((x * x).sum(), 1e-4) ** -0.5,
    "variance": lambda x: ((x - x.mean()) ** 2).mean(),
    "unbiased variance": lambda x: ((x - x.mean()) ** 2).sum() / 5,
    "variance by moments": lambda x: (x * x).mean() - x.mean() * x.mean(),
    "distance": lambda x: op.Sqrt(x * x + (x * 0.5) ** 2),
    "late upcast": lambda x: op.Sqrt((x * x).cast(F32).sum().cast(F16)),
    "norm by Einsum": lambda x: x / op.Sqrt(op.Einsum(x, x, equation="ij,ij->i").unsqueeze(1)),
    "norm by MatMul": lambda x: op.Sqrt(x.unsqueeze(1) @ x.unsqueeze(2)),
    "norm by ones": lambda x: x * ((x * x) @ np.full((6, 1), 0.125) + 1e-4) ** -0.5,
    "variance by Gemm": lambda x: op.Gemm(x, x, transB=1) / 6,
    "variance cast down": lambda x: x / op.Sqrt((x.cast(F32) ** 2).sum().cast(F16) + 1e-4),
    "dot over norms": lambda x: (x * abs_(x)).sum() / (length(x) * length(abs_(x))),
    "dot over ReduceL2": lambda x: (
        (x * abs_(x)).sum() / op.Max(x.reduce("ReduceL2") * abs_(x).reduce("ReduceL2"), 1e-4)
    ),
    "cosine matrix": lambda x: (x @ abs_(x).T) / length(x) / length(abs_(x)).T,
    "projection": lambda x: (x * abs_(x)).sum() / (x * x).sum(),
    "after GELU": lambda x: gelu(x) * op.Reciprocal(op.Sqrt((gelu(x) ** 2).mean() + 1e-5)),
    "log of energy": lambda x: log((x * x).sum()),
}


@pytest.mark.parametrize("name", REGIONS)
def test_squares(name, mode, provider):
    result = assert_fixed(sketch(REGIONS[name], F16), {"x": X}, mode, provider)
    assert {site.rule for site in result.sites} - {"half-gelu"} == {"half-norm"}


def linear_attention(x):
    q, k = op.Relu(x) + 1, abs_(x) + 1
    return (q @ (k.T @ x)) / (q @ k.sum(0).T + 1e-4)


def overlap(x):
    shared = op.Min(abs_(x), 290) * abs_(x - 1)
    return shared / (abs_(x) * abs_(x + 9) + abs_(x * 2) * abs_(x - 1) - shared + 1e-4)


QUOTIENTS = {
    "weighted mean": lambda x: (x * abs_(x)).sum() / op.Clip(abs_(x).sum(), 1e-4),
    "mean by a sum": lambda x: abs_(x * 100).sum() / 6,
    "mean by a factor": lambda x: abs_(x * 100).sum(keep=False).unsqueeze(1) * 0.125,
    "running mean": lambda x: op.CumSum(abs_(x * 100), np.int64(1)) / np.arange(1.0, 7),
    "l1 normalise": lambda x: (y := x * 100) / (y.reduce("ReduceL1") + 1e-4),
    "by a reciprocal": lambda x: (y := abs_(x * 100)) * op.Reciprocal(y.sum()),
    "geometric mean": lambda x: op.Sqrt(abs_(x) * (abs_(x) + 9)),
    "harmonic mean": lambda x: 2 * (a := abs_(x)) * (b := a + 9) / (a + b),
    "dice": lambda x: 2 * (sigmoid(x) * (t := abs_(x * 100))).sum() / (sigmoid(x).sum() + t.sum()),
    "with a bias": lambda x: (x * (x + 3) + x) / (abs_(x) + 1),
    "overlap": overlap,
    "over a neighbour's square": lambda x: (
        x / (op.Pad(op.Slice(x * x, [1], [6], [1]), [0, 1, 0, 0]) + 1) ** 0.75
    ),
    "linear attention": linear_attention,
}


@pytest.mark.parametrize("form", QUOTIENTS.values(), ids=QUOTIENTS)
def test_products_and_sums_on_their_way_to_a_quotient(form, provider):
    result = assert_fixed(sketch(form, F16), {"x": X}, "standard", provider, rtol=4e-3)
    assert [site.rule for site in result.sites] == ["half-norm"]


def test_a_local_response_norm(provider):
    def pooled(squares):
        padded = op.Pad(squares.unsqueeze(1), [0, 0, 1, 0, 0, 1])
        return op.Squeeze(op.AveragePool(padded, kernel_shape=[3]), [1])

    def by_matrix(squares):
        return squares @ (abs(np.subtract.outer(range(6), range(6))) < 2).astype(F16) / 3

    def norm(mean):
        return sketch(lambda x: x / (mean(x * x) * 1e-4 + 1) ** 0.75, F16)

    model, like = norm(pooled), norm(by_matrix)
    assert_fixed(model, {"x": X}, "standard", provider, like=like, rtol=4e-3)


VARIANCES = {
    "means": lambda x: (x * x).mean() - x.mean() ** 2,
    "clamped": lambda x: op.Max(0.0, (x**2).mean() - x.mean() * x.mean()),
    "sums": lambda x: (
        (x * x).sum(keep=False).unsqueeze(1) / 6 - (x.sum(keep=False).unsqueeze(1) / 6) ** 2
    ),
    "unbiased": lambda x: (x.reduce("ReduceSumSquare") - 6 * x.mean() ** 2) / 5,
}
ENDINGS = {
    "divided": lambda x, inverse: (x - x.mean()) * inverse,
    "as in Flax": lambda x, inverse: (x - x.mean()) * (inverse * WEIGHTS[0]),
    "as in Keras": lambda x, inverse: (
        x * (gain := inverse * WEIGHTS[0]) + (WEIGHTS[1] - x.mean() * gain)
    ),
}
OFFSET = np.vstack([X, 2000 + np.array([[0, 1, -1, 0, 2, 0]]), 30 + X[:1] / 8]).astype(F16)


@pytest.mark.parametrize("variance", VARIANCES)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_one_pass_norm_does_not_cancel(variance, ending, provider):
    def form(x):
        return ENDINGS[ending](x, op.Reciprocal(op.Sqrt(VARIANCES[variance](x) + 1e-4)))

    assert_fixed(sketch(form, F16), {"x": OFFSET}, "standard", provider, atol=1e-3)


@pytest.mark.slow
def test_verify_accepts_the_one_pass_norm():
    model = sketch(
        lambda x: ENDINGS["as in Flax"](x, (VARIANCES["clamped"](x) + 1e-4) ** -0.5), F16
    )
    assert onnx_stable.rewrite(model, verify=True).verification.passed


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (x * x).mean() - x.mean(0) ** 2,
        lambda x: (x * x).mean() - (x.mean() ** 2).T,
        lambda x: (x * x).mean(keep=False) - x.mean() ** 2,
        lambda x: (x * x).mean() - op.Abs(x).mean() ** 2,
        lambda x: (x * x).mean() - (x.sum() * (1 / 6)) ** 2 * 0.75,
    ],
)
def test_other_differences_of_moments_keep_their_value(form, provider):
    feeds = {"x": (np.vstack([X, X[::-1]]) * [1, 1, 1, 1, 0.5, 0.75]).astype(F16)}
    assert_fixed(sketch(form, F16, shape=(6, 6)), feeds, "standard", provider)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x / x.reduce("ReduceL2"),
        lambda x: softmax(x @ op.Abs(x).T / 8),
        lambda x: x * ((x.cast(F32) ** 2).mean() ** -0.5).cast(F16),
        lambda x: op.Sqrt(op.Relu(x) ** 2 @ WEIGHTS),
        lambda x: softmax(x @ abs_(x).T / op.Sqrt(op.Gather(op.Shape(x), np.int64(1)).cast(F16))),
        lambda x: x * op.Clip(x + 3, 0, 6) / 6,
        lambda x: (e := exp(x - x.max())) / e.sum(),
        lambda x: (p := sigmoid(x @ WEIGHTS) + 0.5) / p.sum(),
        lambda x: (x + x @ WEIGHTS) / (abs_(x) + 1),
        lambda x: op.Clip((x @ x.T) * -3, -1, 1),
    ],
)
def test_healthy_forms_are_left(form):
    assert rewritten(sketch(form, F16)).sites == []


def test_one_cast_in_and_one_out_and_the_matmul_stays_half():
    model = sketch(lambda x: layer_norm(x @ WEIGHTS) @ WEIGHTS, F16)
    graph = rewritten(model).model.graph
    casts = [node for node in graph.node if node.op_type == "Cast"]
    assert [cast.attribute[0].i for cast in casts] == [1, 10]
    assert [node for node in graph.node if node.op_type == "MatMul"] == [
        node for node in model.graph.node if node.op_type == "MatMul"
    ]


def test_bfloat16_regions_are_widened_too():
    model = sketch(lambda x: op.Sqrt((x * x).sum()), ml_dtypes.bfloat16)
    assert op_types(rewritten(model).model) == ["Cast", "Mul", "ReduceSum", "Sqrt", "Cast"]


def test_gelu_gradient(mode, provider):
    feeds = {"x": X * 4, "g": np.resize(np.array([1, -2, 0, 0.5], F16), X.shape)}
    result = assert_fixed(sketch(gelu_gradient, F16), feeds, mode, provider)
    assert {site.rule for site in result.sites} == {"half-gelu"}


def test_gelu_has_no_infinite_intermediate():
    model = sketch(lambda x: 0.5 * x * (1 + tanh(0.8 * (x + 0.044715 * x * x * x))), F16)
    (site,) = rewritten(model).sites
    assert (site.rule, site.output) == ("half-gelu", model.graph.output[0].name)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: log(1 + exp(x)),
        lambda x: log(exp(x).cast(F32).sum().cast(F16)),
        lambda x: exp(x) / exp(x).sum(),
        lambda x: log(sigmoid(x) * softmax(x)),
        lambda x: x * 64 / (1 + exp(-x / 8)),
    ],
)
def test_exponentials(form, mode, provider):
    assert_fixed(sketch(form, F16), {"x": X}, mode, provider)


def huge(tensor):
    return tensor.graph.tensor(np.array(-1e12, F32)).cast(F16)


OPT_IN = [
    ("half-mask-constant", lambda x, pad: x + pad * huge(x)),
    ("half-mask-sum", lambda x, pad: softmax(x / 16 + pad * huge(x))),
    ("half-mask-sum", lambda x, pad: softmax(x / 16 - 30 + pad * -65504)),
    ("half-mask-sum", lambda x, pad: softmax(op.Reshape(x / 16 - 30 - pad * 65504, [3, 1, 6]))),
    (
        "half-mask-sum",
        lambda x, pad: softmax(x / 16 + (pad.cast(F32) * np.array(-1e9, F32)).cast(F16)),
    ),
    ("half-mask-sum", lambda x, pad: softmax(op.Where(pad > 0, huge(x), x / 16))),
    ("half-softmax-cast", lambda x, pad: softmax(x / 16).cast(F32) * np.array(1e6, F32)),
    ("half-cast-pair", lambda x, pad: (x.cast(F32) * x.cast(F32)).cast(F16).cast(F32)),
]


@pytest.mark.parametrize(("rule", "form"), OPT_IN)
def test_opt_in(rule, form, mode, provider):
    model = sketch(form, F16)
    feeds = {"x": X.round(), "pad": np.array([[0, 0, 1, 1, 0, 0], [0] * 6, [1] * 6], F16)}
    assert rewritten(model, mode).sites == []
    result = assert_fixed(model, feeds, mode, provider, enable=[rule], rtol=2e-3, atol=1e-4)
    assert [site.rule for site in result.sites] == [rule]


def rms_norm(x):
    return x / op.Sqrt((x * x).mean())


def stream(x):
    first = x * 100 + x * 100
    return rms_norm(first + rms_norm(first) * 5000)


def scores(x):
    return x @ op.Abs(x).T


SOURCES = [
    ("half-scores", lambda x: scores(x) / 16),
    ("half-scores", lambda x: softmax(scores(x) * 0.125 + np.array([0, 0, -1e4]))),
    ("half-scores", lambda x: softmax((scores(x) / 8).cast(F32)).cast(F16)),
    ("half-scores", lambda x: softmax(op.Einsum(x, x + 1, equation="id,jd->ij") * 0.125)),
    ("half-scores", lambda x: softmax((x.unsqueeze(1) * op.Abs(x)).sum(keep=False) / 8)),
    ("half-scores", lambda x: softmax(x @ (WEIGHTS * 200) / 64)),
    ("half-norm-input", lambda x: rms_norm((x * 100 + x * 100).cast(F32)).cast(F16)),
    ("half-norm-input", lambda x: op.LayerNormalization(x * 100 + x * 100, WEIGHTS[0])),
    ("half-norm-input", lambda x: op.LayerNormalization(x @ (WEIGHTS * 200), WEIGHTS[0])),
    ("half-norm-input", stream),
]


@pytest.mark.parametrize(("rule", "form"), SOURCES)
def test_what_overflows_before_it_is_normalised(rule, form, mode, provider):
    model = sketch(form, F16)
    assert_fixed(model, {"x": X}, mode, provider, enable=[rule], atol=1e-3)
    assert_fixed(model, {"x": X}, mode, provider, enable=["all"], atol=1e-3)


def test_a_sum_that_is_also_an_output_is_no_norms_input():
    model = sketch(lambda x: (total := x + x, op.LpNormalization(total)), F16)
    assert rewritten(model, enable=["half-norm-input"]).sites == []


FREQUENCIES = np.array([[1, 0.3162, 0.1]], F16)


@pytest.mark.parametrize(
    "angle",
    [
        lambda n: n.cast(F16) * FREQUENCIES,
        lambda n: op.Tile(n.cast(F16) @ FREQUENCIES, [1, 2]),
        lambda n: op.Concat(t := n.cast(F16) * FREQUENCIES, t, axis=1),
        lambda n: (n.cast(F32) * FREQUENCIES.astype(F32)).cast(F16),
    ],
)
def test_rotary_positions(angle):
    model = sketch(lambda n: op.Cos(angle(n)), np.int64, shape=("rows", 1))
    feeds = {"n": np.array([[3], [2049], [30001]])}
    (before,) = run_node_by_node(model, feeds)
    (after,) = run_node_by_node(rewritten(model, enable=["half-angles"]).model, feeds)
    true = np.tile(np.cos(feeds["n"] * FREQUENCIES.astype(np.float64)), after.shape[1] // 3)
    assert np.abs(after - true).max() < 1e-3 < 0.1 < np.abs(before - true).max()


def test_a_softmax_keeps_the_subnormal_share_that_the_cpu_provider_kept(mode):
    model = sketch(lambda x, z: (exp(x) ** 3) ** -0.5 @ softmax(z), F16, 21, shape=(2, 2))
    feeds = {"x": np.full((2, 2), -200, F16), "z": np.array([[-200, -100], [0, 0]], F16)}
    assert_kept(model, feeds, mode)


def test_the_tiny_logarithm_of_an_increment_reaches_its_root_unrounded(mode):
    model = sketch(lambda x, y: (log(exp(y) + x * 2**-14) - log(exp(y))) ** -0.5, F16, shape=(1, 3))
    feeds = {"x": np.array([[0.0022, 0.001, 0.003]], F16), "y": np.zeros((1, 3), F16)}
    assert_fixed(model, feeds, mode)


def test_a_fused_site_is_not_rounded_before_the_next_one_divides_by_it(mode):
    def formula(x, y):
        return y * log(y) / log(1 + exp(x))

    feeds = {"x": np.array([[-15.66, 1]], F16), "y": np.array([[1e-3, 0.5]], F16)}
    assert_fixed(sketch(formula, dtype=F16, shape=(1, 2)), feeds, mode)
