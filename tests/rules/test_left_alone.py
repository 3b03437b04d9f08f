"""Healthy graphs come back byte for byte, and a site that is passed over says why."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import rewritten
from onnx import numpy_helper
from sketch import F16, F32, exp, log, op, sigmoid, sketch, softmax, tanh

import onnx_stable

WEIGHTS = np.random.default_rng(0).normal(size=(6, 6))


def layer_norm(x):
    centred = x - x.mean()
    return centred / op.Sqrt((centred**2).mean() + 1e-5)


def unit_length(x):
    return x / op.Sqrt((x * x).sum())


def attention(x):
    return softmax(x @ x.T) @ (x @ WEIGHTS)


def transformer(x):
    for _ in range(48):
        x = layer_norm(x + attention(x) @ WEIGHTS)
        x = x + (x * sigmoid(x)) @ WEIGHTS
    return x


def flow(x, s):
    for _ in range(3):
        x = x * exp(s) + x @ WEIGHTS
        x = (x - s) / exp(s @ WEIGHTS)
    return x


def top_k_router(x):
    shares, _ = op.TopK(softmax(x), [2], outputs=2)
    return shares / shares.sum()


def online_softmax(x, old_peak, old_total):
    peak = op.Max(old_peak, x.max())
    total = old_total * exp(old_peak - peak) + exp(x - peak).sum()
    return exp(x - peak) / total, log(total) + peak


HEALTHY = {
    "silu": lambda x: x * sigmoid(x),
    "silu by hand": lambda x: x / (1 + exp(-x)),
    "normalised silu": lambda x: unit_length(x * sigmoid(x)),
    "gelu": lambda x: 0.5 * x * (1 + tanh(0.8 * (x + 0.044715 * x**3))),
    "tanh gradient": lambda x, g: g * (1 - tanh(x) * tanh(x)),
    "relu variants": lambda x: op.Elu(op.LeakyRelu(op.Relu(x))),
    "attention": lambda x: unit_length(layer_norm(attention(layer_norm(attention(x) + x)))),
    "position buckets": lambda x: log(op.Abs(x) / 8) / 2.7,
    "shifted softmax": lambda x: exp(x - x.max()) / exp(x - x.max()).sum(),
    "shifted with a temperature": lambda x: (e := exp((x - x.max()) / 0.5)) / e.sum(),
    "shifted without keepdims": lambda x: log(exp(x - x.max(keep=False).unsqueeze(1)).sum()),
    "shifted logaddexp": lambda a, b: log(exp(a - op.Max(a, b)) + exp(b - op.Max(a, b))),
    "logaddexp by abs": lambda a, b: op.Max(a, b) + log(1 + exp(-op.Abs(a - b))),
    "online softmax": online_softmax,
    "lone sigmoid": lambda x: sigmoid(x),
    "sigmoid from the safe side": lambda x: 1 / (1 + exp(-x)),
    "reparameterisation": lambda mu, v, noise: (mu + exp(v * 0.5) * noise) @ WEIGHTS,
    "flow": flow,
    "deep transformer": transformer,
    "state space": lambda h, rate, x: (h * exp(rate) + x) * exp(rate) + x,
    "lstm cell": lambda c, x: sigmoid(x) * tanh(sigmoid(-x) * c + (1 - sigmoid(c)) * tanh(x)),
    "router": top_k_router,
    "almost one": lambda x: log(x + 1.0001),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_graph_is_untouched(name, mode):
    assert rewritten(sketch(HEALTHY[name]), mode).sites == []


def test_silu_is_untouched_even_by_opt_in_rules():
    assert (
        rewritten(sketch(lambda x: x * sigmoid(x) + x * sigmoid(x * 1.702)), enable=["all"]).sites
        == []
    )


def test_a_norm_that_is_already_in_float32_is_untouched():
    model = sketch(lambda x: layer_norm(x.cast(F32)).cast(F16), F16)
    for constant in model.graph.initializer:
        if constant.data_type == 10:
            constant.CopyFrom(_as_float32(constant))
    assert rewritten(model, enable=["all"]).sites == []


def _as_float32(tensor):
    return numpy_helper.from_array(numpy_helper.to_array(tensor).astype(F32), tensor.name)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (lambda x: log(softmax(x) + 1e-8), "adds an epsilon"),
        (lambda x: log(op.Clip(softmax(x), 1e-7)), "clamps"),
        (lambda x: log(sigmoid(x) + 1e-8), "log-epsilon is opt-in"),
        (lambda x: log(exp(x).cast(np.int32).cast(F32)), "cast to an integer"),
        (lambda x: log(op.Dropout(sigmoid(x), 0.5, np.array(True))), "training mode"),
        (lambda x: log(op.DequantizeLinear(op.QuantizeLinear(softmax(x), 0.5), 0.5)), "quantized"),
    ],
)
def test_what_the_author_put_in_between_is_reported(form, reason):
    result = rewritten(sketch(form))
    assert result.sites == []
    assert reason in result.skipped[0].reason


def test_a_quotient_is_not_made_exact_on_one_side_only():
    model = sketch(lambda x: op.Sin(sigmoid(x) * -3) / sigmoid(x))
    result = rewritten(model, disable=["shared-probability"])
    assert result.sites == []
    assert any("both sides of its division" in each.reason for each in result.skipped)


def test_before_opset_13_a_product_of_unknown_rank_is_reported_as_a_hazard():
    model = sketch(lambda a, b: log(exp(a) @ exp(b)), opset=12, shape=None)
    (skipped,) = rewritten(model).skipped
    assert (skipped.rule, skipped.by_choice) == ("log-matmul-exp", False)


def test_a_disabled_rule_is_reported_and_the_others_still_fire():
    model = sketch(lambda x: (log(sigmoid(x)), log(softmax(x))))
    result = rewritten(model, disable=["log-sigmoid"])
    assert [site.rule for site in result.sites] == ["log-softmax"]
    assert [(each.before, each.reason) for each in result.skipped] == [
        ("log(sigmoid(x))", "the rule log-sigmoid is disabled")
    ]


@pytest.mark.parametrize("opset", [6, 99])
def test_an_opset_outside_the_known_range_is_left_alone(opset):
    result = rewritten(sketch(lambda x: log(sigmoid(x)), opset=opset))
    assert result.sites == []
    assert f"opset {opset}" in result.skipped[0].reason


def test_the_docs_list_every_rule_as_the_command_does():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "update_rules.py"))
    assert script["table"]() in script["PAGE"].read_text(encoding="utf-8")


def test_unknown_rule_is_an_input_error():
    with pytest.raises(onnx_stable.InputError, match="unknown rule 'log-sigmod'"):
        onnx_stable.rewrite(sketch(lambda x: log(x)), disable=["log-sigmod"])


@pytest.mark.parametrize("form", [op.Sqrt, lambda gap: log(gap**-0.5)])
def test_a_root_of_what_overflows_only_below_zero_is_no_site(form):
    assert not rewritten(sketch(lambda x, y: form(x - exp(y)))).sites


@pytest.mark.parametrize("form", [lambda x: sigmoid(x) * exp(x), lambda x: exp(-x) / exp(x)])
def test_factors_that_rise_and_fall_together_are_no_site(form):
    assert rewritten(sketch(form)).sites == []
