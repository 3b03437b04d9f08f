"""What the rewriter really emits passes, for a site of each kind and in both modes."""

import pytest
from verify.handmade import LAST, LOG_SIGMOID, LOG_SOFTMAX, ONE, model

import onnx_stable

HALF = {"inputs": "float16[N, 768] x", "outputs": "float16[N, 768] y"}
CASES = {
    "composition": ("p = Sigmoid(x) q = Softmax(x) m = Mul(p, q) y = Log(m)", {}),
    "entropy": (LOG_SOFTMAX.replace("y =", "l =") + " y = Mul(p, l)", {}),
    "gradient": (
        ONE + "p = Sigmoid(x) d = Div(g, p) q = Sub(one, p) s = Mul(p, q) y = Mul(d, s)",
        {"inputs": "float[N, 6] x, float[N, 6] g"},
    ),
    "float16 norm": (
        LAST + "q = Mul(x, x) m = ReduceMean(q, last) r = Sqrt(m) y = Div(x, r)",
        HALF,
    ),
    "bfloat16": (LOG_SIGMOID, {"inputs": "bfloat16[N, 6] x", "outputs": "bfloat16[N, 6] y"}),
    "large matrices": (
        "ea = Exp(a) eb = Exp(b) p = MatMul(ea, eb) y = Log(p)",
        {"inputs": "float[8, 256, 256] a, float[8, 256, 256] b", "outputs": "float[8, 256, 256] y"},
    ),
    "tf2onnx": ("y = Expm1(x)", {}),
    "opt-in": ("y = Sigmoid(x)", {}),
}


@pytest.mark.parametrize("mode", ["standard", "custom"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_rule_passes(case, mode):
    body, types = CASES[case]
    original = model(body, **types)
    rewritten = onnx_stable.rewrite(original, mode, enable=["all"] if case == "opt-in" else [])
    result = onnx_stable.verify(original, rewritten.model)
    assert result.passed, result
    assert all(site.rule for site in result.sites)
    assert sum(site.judgement.judged for site in result.sites) > 1000


def test_an_embedded_function_is_judged_although_the_library_would_hide_it():
    original = model(LOG_SIGMOID)
    fused = onnx_stable.rewrite(original, "custom").model
    (function,) = fused.functions
    del function.node[:]
    function.node.add(op_type="Neg", input=function.input, output=function.output)
    (site,) = onnx_stable.verify(original, fused).sites
    assert site.verdict == "failed"
    assert "embedded functions" in site.judgement.reason
