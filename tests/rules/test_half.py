"""Half-precision range, judged with every intermediate really stored in float16."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_fixed, rewritten
from sketch import F16, F32, exp, log, op, op_types, sigmoid, sketch, softmax, tanh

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
    "log of energy": lambda x: log((x * x).sum()),
}


@pytest.mark.parametrize("name", REGIONS)
def test_squares(name, mode, provider):
    result = assert_fixed(sketch(REGIONS[name], F16), {"x": X}, mode, provider)
    assert {site.rule for site in result.sites} == {"half-norm"}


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
