"""Every rule is held to the examples that it carries."""

import re

import numpy as np
import pytest
from harness import assert_fixed, rewritten, run_original
from sketch import from_formula

from onnx_stable.rewriters.catalog import CATALOG

each_rule = pytest.mark.parametrize("rule", CATALOG.rules, ids=lambda rule: rule.name)


def built(formula, example):
    feeds = {name: np.array(values, example.dtype) for name, values in example.inputs.items()}
    feeds = {name: array for name, array in feeds.items() if re.search(rf"\b{name}\b", formula)}
    return from_formula(formula, feeds, example.dtype, example.opset), feeds


def loads(model, feeds):
    try:
        run_original(model, feeds)
    except Exception:
        return False
    return True


@each_rule
def test_it_fixes_its_example(rule, mode, provider):
    model, feeds = built(rule.fixes.formula, rule.fixes)
    options = {"enable": [rule.name], "loads": loads(model, feeds), "atol": 0}
    meant, _ = built(rule.fixes.means, rule.fixes)
    result = assert_fixed(model, feeds, mode, provider, like=meant, **options)
    assert rule.name in [site.rule for site in result.sites]


@each_rule
def test_it_leaves_its_look_alike(rule):
    model, _ = built(rule.leaves, rule.fixes)
    assert rewritten(model, enable=[rule.name]).sites == []


@each_rule
def test_it_does_nothing_while_it_is_off(rule):
    model, _ = built(rule.fixes.formula, rule.fixes)
    result = rewritten(model, disable=[rule.name] if rule.default else [])
    assert rule.name not in [site.rule for site in result.sites]


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("log-matmul-exp", "Log(Exp(x) @ Exp(x) + Exp(x))"),
        ("log-matmul-exp", "(Exp(x) @ Exp(x)) / Exp(x)"),
        ("log-cumsum-exp", "Log(CumSum(Exp(x), [0]) * Sigmoid(x))"),
        ("log-sigmoid", "Log(Sigmoid(x) * Softmax(x))"),
        ("log-sigmoid", "(1 - Cos(x)) * x - Log(Sigmoid(x))"),
    ],
)
def test_a_disabled_form_is_not_emitted_inside_another_site(name, formula, mode):
    model = from_formula(formula, {"x": np.zeros((40, 40), np.float32)})
    assert rewritten(model, mode).sites
    result = rewritten(model, mode, disable=[name])
    assert result.sites == []
    assert name in result.skipped[0].reason
    assert result.skipped[0].by_choice


@pytest.mark.parametrize(
    ("formula", "most_nodes"),
    [
        ("Log(Sigmoid(x))", 14),
        ("Log(1 - Exp(x))", 40),
        ("Log(1 + Erf(x))", 74),
        ("Log(Erf(x + 1) - Erf(x))", 150),
    ],
)
def test_no_rule_goes_on_to_rewrite_the_inside_of_a_stable_form(formula, most_nodes):
    model = from_formula(formula, {"x": np.zeros(4, np.float32)})
    (site,) = rewritten(model, enable=["all"]).sites
    assert site.nodes_added <= most_nodes
