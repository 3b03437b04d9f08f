"""A part over its whole stays within 1, and is exactly 1 where the model's readers count on it."""

import numpy as np
import pytest
from harness import is_right, rewritten, run, runs_of
from sketch import (
    F32,
    exp,
    log,
    normalised,
    op,
    op_types,
    running,
    sigmoid,
    sketch,
    softmax,
    softplus,
)
from truth import truth

PARTS = {
    "weighted exponentials": lambda x, y: (exp(x) * op.Abs(y), exp(y)),
    "sigmoids": lambda x, y: (sigmoid(x), sigmoid(y)),
    "softpluses": lambda x, y: (softplus(x), softplus(y)),
}


def least(p):
    return p.reduce("ReduceMin")


def logits(rows):
    rng = np.random.default_rng(0)
    spread = np.geomspace(0.1, 8, rows)[:, None]
    return {name: (rng.normal(size=(rows, 3)) * spread).astype(F32) for name in "xy"}


def model_of(form, parts):
    return sketch(lambda x, y: form(*PARTS[parts](x, y)), shape=("rows", 3))


def outputs(model, feeds, mode):
    result = rewritten(model, mode)
    assert result.sites
    return [after for (after,) in runs_of(result, feeds, mode)]


OF_A_WINNER = {
    "over the largest": lambda p, q: p / p.max(),
    "over the least": lambda p, q: p / least(p),
    "over the larger": lambda p, q: p / op.Max(p, q),
    "the lesser over one": lambda p, q: op.Min(p, q) / p,
    "scaled to its range": lambda p, q: (p - least(p)) / (p.max() - least(p)),
}


@pytest.mark.parametrize("name", OF_A_WINNER)
def test_the_winner_has_exactly_one(name, mode):
    model, feeds = model_of(OF_A_WINNER[name], "sigmoids"), logits(60)
    is_winner = truth(model, feeds)[0] == 1
    assert is_winner.sum() >= 60
    for after in outputs(model, feeds, mode):
        assert (after[is_winner] == 1).all()


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize(
    "form",
    [lambda p, q: p / (p + q), lambda p, q: p / running(p), lambda p, q: p / p.max()],
    ids=["of two", "of a running sum", "of the largest"],
)
def test_a_share_never_passes_one(form, parts, mode):
    feeds = {name: x * 3 for name, x in logits(3000).items()}
    for after in outputs(model_of(form, parts), feeds, mode):
        assert after.max() == 1


def test_nor_does_a_tanh_by_hand():
    model = sketch(lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)), shape=["count"])
    (after,) = outputs(model, {"x": np.linspace(7, 10, 5000, dtype=F32)}, "standard")
    assert after.max() == 1


AT_THE_EDGE = {
    "a power of the rest of a distribution": lambda p, q: (1 - running(p) / p.sum()) ** 1.5,
    "an angle": lambda p, q: op.Acos(p / op.Sqrt((p * p).sum())),
    "the angle of a running share": lambda p, q: op.Acos(2 * running(p) / p.sum() - 1),
    "a winner by its logarithm": lambda p, q: op.Acos(exp(log(softmax(p)) - log(softmax(p).max()))),
    "the deviation of a share": lambda p, q: op.Sqrt((r := p / running(p)) - r * r),
    "a level of 255": lambda p, q: op.Floor(running(p) / p.sum() * 255),
    "the root of a loss": lambda p, q: op.Sqrt(-log(op.Min(softmax(p), softmax(q)) / softmax(p))),
}


@pytest.mark.parametrize("name", AT_THE_EDGE)
def test_what_reads_it_at_one_stays_right(name, mode):
    model, feeds = model_of(AT_THE_EDGE[name], "weighted exponentials"), logits(150)
    feeds = {name: x.clip(-9, 9) * (1 if "angle" in name else 0.5) for name, x in feeds.items()}
    (before,), (true,) = run(model, feeds), truth(model, feeds)
    for after in outputs(model, feeds, mode):
        assert not (np.isnan(after) & np.isfinite(before) & np.isfinite(true)).any()
        assert (after == true)[before == true].all()


def test_a_share_that_nothing_reads_at_one_keeps_no_naive_nodes():
    result = rewritten(model_of(lambda p, q: p / (p + q), "sigmoids"))
    assert "Sigmoid" not in op_types(result.model)


RATIOS = {
    "of exponentials": lambda x, y: exp(x) / exp(y),
    "from logarithms": lambda x, y: exp(log(softmax(x)) - log(softmax(y))),
    "of softmaxes": lambda x, y: softmax(x) / softmax(y),
    "of sigmoids": lambda x, y: sigmoid(x) / sigmoid(y),
    "of shares": lambda x, y: normalised(exp(x)) / normalised(exp(y)),
}
DIVERGENCES = {
    "forward": lambda r: r - 1 - log(r),
    "negated": lambda r: 1 - r + log(r),
    "reverse": lambda r: r * log(r) - (r - 1),
    "its root": lambda r: op.Sqrt(r - 1 - log(r)),
}


@pytest.mark.parametrize("ratio", RATIOS)
@pytest.mark.parametrize("name", DIVERGENCES)
def test_the_divergence_of_close_policies_keeps_its_digits(name, ratio, mode):
    """It is near 1e-6, so one rounding of 1 is a twentieth of it."""
    model = sketch(lambda x, y: DIVERGENCES[name](RATIOS[ratio](x, y)), shape=("rows", 3))
    x = logits(12)["x"].clip(-0.5, 0.5)
    feeds = {"x": x, "y": x + np.array([3e-3, -3e-3, -3e-3], F32)}
    (true,) = truth(model, feeds)
    for after in [run(model, feeds)[0], *outputs(model, feeds, mode)]:
        assert is_right(after, true, rtol=2e-3, atol=0).all()


def jensen_shannon(log_ratio):
    def distance(x, y):
        p, q = softmax(x), softmax(y)
        return op.Sqrt((p * log_ratio(p, (p + q) / 2) + q * log_ratio(q, (p + q) / 2)).sum())

    return distance


VANISHING = {
    "a distance by quotients": jensen_shannon(lambda a, b: log(a / b)),
    "a distance by differences": jensen_shannon(lambda a, b: log(a) - log(b)),
    "a shifted softplus": lambda x, y: softplus(x - y) - float(np.log(2)),
    "a soft maximum": lambda x, y: log((exp(x) + exp(y)) / 2) - x,
}


@pytest.mark.parametrize("name", VANISHING)
def test_what_vanishes_for_equal_inputs_is_exactly_zero(name, mode):
    x = logits(40)["x"]
    for after in outputs(sketch(VANISHING[name], shape=("rows", 3)), {"x": x, "y": x}, mode):
        assert not after.any()


@pytest.mark.parametrize("source", [exp, sigmoid, softplus])
def test_the_log_survival_after_the_last_bin_stays_infinite(source, mode):
    def survival(x, y):
        return log(1 - exp(log(running(p := source(x))) - log(p.sum())))

    feeds = {name: x.clip(-3, 3) for name, x in logits(40).items()}
    for after in outputs(sketch(survival, shape=("rows", 3)), feeds, mode):
        assert (after[:, -1] == -np.inf).all() and np.isfinite(after[:, :-1]).all()
