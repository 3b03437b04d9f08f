"""A Tanh or an Erf that is moved before it is taken from its plateau."""

import numpy as np
import pytest
from harness import assert_fixed, rewritten
from sketch import F16, F32, columns, log, op, sigmoid, sketch, tanh

X = np.array([[0.5, -12, 30, -4.5], [9.5, 2, -200, 7]])
MOVES = {
    "a slice": lambda t: columns(t, 1, 4),
    "a gather": lambda t: op.Gather(t, [2, 2, 1], axis=1),
    "a reshape": lambda t: op.Reshape(t, [-1, 2]),
    "a split": lambda t: t.graph.node("Split", [t, [1, 3]], outputs=2, axis=1)[1],
}
FORMS = {
    "a squashed action": lambda x, move: log(1 - move(tanh(x)) ** 2),
    "its square": lambda x, move: log(1 - move(tanh(x) ** 2)),
    "a probability": lambda x, move: log(0.5 + 0.5 * move(tanh(x))),
    "a normal tail": lambda x, move: log(1 - move(op.Erf(x / 16))),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, move, mode):
    x = X if form != "a normal tail" else X * [1, -8, 4, 1]
    model = sketch(lambda x: FORMS[form](x, MOVES[move]), shape=(2, 4))
    assert_fixed(model, {"x": x.astype(F32)}, mode)


@pytest.mark.parametrize("odd", [tanh, lambda x: op.Erf(x / 16)])
def test_both_tails(odd, mode):
    model = sketch(lambda x: log(1 - op.Abs(odd(x))), shape=(2, 4))
    assert_fixed(model, {"x": X.astype(F32)}, mode)


def test_float16(mode):
    model = sketch(lambda x: log(1 - columns(tanh(x), 1, 4) ** 2), F16, shape=(2, 4))
    assert_fixed(model, {"x": X.astype(F16)}, mode)


def test_neighbours_are_subtracted_exactly(mode):
    model = sketch(lambda x: log(columns(tanh(x), 1, 4) - columns(tanh(x), 0, 3)), shape=(1, 4))
    assert_fixed(model, {"x": np.array([[-30, -12, 11, 40]], F32)}, mode)


def test_log1p_of_what_may_have_been_rounded_to_minus_one_is_a_partial_cure():
    (site,) = rewritten(sketch(lambda x, w: log(1 - w * sigmoid(x)))).sites
    assert "a partial cure" in site.after
    (site,) = rewritten(sketch(lambda x, w: log(1 - w * x))).sites
    assert "partial" not in site.after
