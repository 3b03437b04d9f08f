"""Measures the table of exported functions in rules.md again: `python docs/update_exports.py`.

It needs torch, onnxscript and mpmath.
"""

import logging
import re
import warnings
from pathlib import Path

import mpmath
import numpy as np
import onnxruntime
import torch

import onnx_stable

PAGE = Path(__file__).with_name("rules.md")
HEADER = "| Right in float32 | Formulas |\n|---|---|\n"
WIDE, SMALL = [-80, -20, -1, 0.5, 20, 80], [-1e-10, 1e-6, 0.5]
FAR, TAIL = [-200, -20, 0.5, 20, 200], [-8, -4.5, 0.5, 4.5, 8]
# PyTensor's name for the rewrite, the naive formula, and inputs.
PYTENSOR = [
    ("local_log1p", "log(1 + x)", SMALL),
    ("local_expm1", "exp(x) - 1", SMALL),
    ("local_log1p_plusminus_exp", "log1p(exp(x))", [-80, -20, 0.5, 200]),
    ("local_log1p_plusminus_exp", "log1p(-exp(x))", [-1e-10, -1, -30]),
    ("logmexpm1_to_log1mexp", "log(-expm1(x))", [-1e-10, -1, -30]),
    ("logdiffexp_to_log1mexpdiff", "log(exp(x) - exp(x / 2))", [1e-8, 1, 200]),
    ("local_log_add_exp", "log(exp(x) + exp(x / 2))", FAR),
    ("local_log_sum_exp", "log(sum(exp(x)))", FAR),
    ("local_logsoftmax", "log(softmax(x))", [-200, -20, 0.5, 1]),
    ("local_softmax_stabilize", "exp(x) / sum(exp(x))", [150, 199, 200]),
    ("logsigm_to_softplus", "log(sigmoid(x))", WIDE),
    ("log1msigm_to_softplus", "log(1 - sigmoid(x))", WIDE),
    ("log1p_neg_sigmoid", "log1p(-sigmoid(x))", WIDE),
    ("local_1msigmoid", "1 - sigmoid(x)", WIDE),
    ("local_exp_over_1_plus_exp", "exp(x) / (1 + exp(x))", [-80, 0.5, 200]),
    ("local_reciprocal_1_plus_exp", "1 / (1 + exp(x))", WIDE),
    ("local_sigm_times_exp", "sigmoid(-x) * exp(x)", [-80, 0.5, 20, 200]),
    ("local_one_minus_erf", "1 - erf(x)", TAIL),
    ("local_one_plus_erf", "1 + erf(x)", TAIL),
    ("local_erf_minus_one", "erf(x) - 1", TAIL),
    ("local_one_minus_erfc", "1 - erfc(x)", SMALL),
    ("local_erf_neg_minus_one", "erfc(-x) - 1", SMALL),
    ("local_log_erfc", "log(erfc(x))", [-3, 0.5, 5, 30]),
    ("local_grad_log_erfc_neg", "exp(-x * x) / erfc(x)", [-3, 0.5, 5, 30]),
    ("local_log_prod_to_sum_log", "log(prod(x))", [1e-20, 1e-20, 1e-20, 0.5]),
    ("local_log_div", "log(exp(x) / (2 + x * x))", FAR),
    ("local_log_iv", "log(i0(x))", [0.5, 200]),
    ("local_log_kv", "log(modified_bessel_k0(x))", [0.5, 200]),
]
# The call, its definition, and inputs.
SPECIAL = [
    ("entr(x)", "-x * log(x)", [1e-30, 0.5, 20]),
    ("erf(x)", "erf(x)", [*SMALL, 4]),
    ("erfc(x)", "erfc(x)", TAIL),
    ("erfcx(x)", "exp(x * x) * erfc(x)", [-5, 0.5, 5, 30]),
    ("exp2(x)", "2 ** x", WIDE),
    ("expit(x)", "sigmoid(x)", WIDE),
    ("expm1(x)", "expm1(x)", SMALL),
    ("log1p(x)", "log1p(x)", SMALL),
    ("log_ndtr(x)", "log(erfc(-x / sqrt(2)) / 2)", [-30, -6, 0.5, 6]),
    ("log_softmax(x, 0)", "log(softmax(x))", [-200, -20, 0.5, 1]),
    ("logit(x)", "log(x / (1 - x))", [1e-30, 0.4999, 0.9999]),
    ("logsumexp(x, 0)", "log(sum(exp(x)))", FAR),
    ("ndtr(x)", "erfc(-x / sqrt(2)) / 2", TAIL),
    ("round(x)", "nint(x)", [-2.5, 0.4, 1e9]),
    ("sinc(x)", "sincpi(x)", [0, 1e-10, 0.5, 2.25]),
    ("softmax(x, 0)", "softmax(x)", [150, 199, 200]),
    ("xlog1py(x, x)", "x * log1p(x)", SMALL),
    ("xlogy(x, x)", "x * log(x)", [1e-30, 0.5, 20]),
]


def on_each(function):
    return np.frompyfunc(function, 1, 1)


EXACT = {name: on_each(getattr(mpmath, name)) for name in dir(mpmath) if name.islower()
         if callable(getattr(mpmath, name))}  # fmt: skip
EXACT |= {
    "sum": np.sum,
    "prod": np.prod,
    "sigmoid": on_each(mpmath.sigmoid),
    "softmax": lambda x: EXACT["exp"](x) / EXACT["exp"](x).sum(),
}
TORCH = vars(torch) | vars(torch.special) | {"softmax": lambda x, dim=0: x.softmax(dim)}


class Formula(torch.nn.Module):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text

    def forward(self, x):
        return eval(self.text, TORCH | {"x": x})


def exported(formula: str, x: np.ndarray):
    arguments = (torch.from_numpy(x),)
    try:
        return torch.onnx.export(Formula(formula).eval(), arguments, verbose=False).model_proto
    except torch.onnx.OnnxExporterError:
        return None


def verdict(formula: str, definition: str, points: list[float]) -> str:
    x = np.array(points, np.float32)
    if (model := exported(formula, x)) is None:
        return "Not exported"
    with mpmath.workdps(600):
        exact = eval(definition, EXACT | {"x": on_each(mpmath.mpf)(x.astype(float))})
        expected = np.array(exact).astype(float)

    def is_right(**options) -> bool:
        fixed = onnx_stable.rewrite(model, **options).model
        (got,) = onnxruntime.InferenceSession(fixed.SerializeToString()).run(None, {"x": x})
        return np.allclose(got, expected, rtol=1e-5, atol=0)

    if is_right(disable=["all"]):
        return "As exported"
    if is_right():
        return "After `rewrite`"
    rules = sorted({site.rule for site in onnx_stable.rewrite(model, enable=["all"]).sites})
    return f"With `--enable {','.join(rules)}`" if is_right(enable=rules) else "No"


def table() -> str:
    entries = [(formula, formula, points) for _, formula, points in PYTENSOR] + [*SPECIAL]
    groups: dict[str, list[str]] = {}
    for entry in entries:
        groups.setdefault(verdict(*entry), []).append(f"`{entry[0]}`")
    rows = (f"| {name} | {', '.join(formulas)} |\n" for name, formulas in groups.items())
    return f"{HEADER}{''.join(rows)}\n"


def also_exported() -> list[str]:
    """The functions of torch.special that the exporter takes, though the table lacks them."""
    listed = {call.partition("(")[0] for call, _, _ in SPECIAL}
    x = np.array([0.25, 0.5], np.float32)
    found = []
    for name in sorted(set(torch.special.__all__) - listed):
        calls = (f"{name}({arguments})" for arguments in ("x", "x, x", "x, 2", "2, x"))
        found += [name] * any(exported(call, x) for call in calls)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    onnxruntime.set_default_logger_severity(3)
    old_table = re.compile(re.escape(HEADER) + r"(\|.*\n)*\n")
    page = old_table.sub(lambda _: table(), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")
    print("Exported, but not in the table:", also_exported())
