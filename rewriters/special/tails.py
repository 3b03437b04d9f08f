"""A Gaussian tail that is the result itself. Its logarithms and ratios are exp/log sites."""

from __future__ import annotations

from onnx_stable._graph.operators import ADDITIONS
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.reading import follows_exponential, read
from onnx_stable.rewriters.algebra.sites import value_fix
from onnx_stable.rewriters.algebra.terms import Normal, NormalGap
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds
from onnx_stable.rewriters.spellings import multiple


def _only_gates(value: Value, x: Value) -> bool:
    """As in GELU, where the tail is multiplied by its own argument."""

    def gates(result: Value) -> bool:
        if multiple(result).core is multiple(value).core:
            return _only_gates(result, x)
        return result.op == "Mul" and any(multiple(each).core is x for each in result.inputs)

    readers = value.same.readers
    return bool(readers) and all(gates(node.outputs[0]) for node in readers)


@Rule(
    "gaussian-tail",
    "1 - erf(x), (1 + erf(x)) / 2, erf(a) - erf(b) -> erfc, from its own polynomial",
    "float32 misses 1e-4 from x = 2.4 and gives 0 from x = 3.9, where erfc is 3e-8",
    fixes=Example("1 - Erf(x)", x=[-3, 0.5, 4, 7]),
    leaves="x * 0.5 * (1 + Erf(x / 1.4142135))",
    default=False,
    stays_finite=True,
    forms=("Erfc",),
)
@finds(*ADDITIONS, if_model_has=["Erf"])
def gaussian_tail(root: Value) -> Fix | None:
    if not follows_exponential(root):
        return None
    atom = (term := read(root)).sole
    if not isinstance(atom, Normal | NormalGap) or not reach(term).small:
        return None
    if isinstance(atom, Normal) and _only_gates(root, multiple(atom.growth.exponent[0][0]).core):
        return None
    return value_fix(root, term)


RULES = (gaussian_tail,)
