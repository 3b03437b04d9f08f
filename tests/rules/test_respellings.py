"""A hazard is cured as well in each spelling of its operators."""

import pytest
from harness import assert_all_right, assert_fixed, extreme_rows, is_right, rewritten, run
from respelling import SPELLINGS, respelled
from sketch import F32, exp, log, op, row, sigmoid, sketch, softmax
from truth import truth

HAZARDS = {
    "log-sigmoid": lambda x: log(1 - sigmoid(x)),
    "log-softmax": lambda x: x - log(exp(x).sum()),
    "softmax": lambda x: exp(x) / exp(x).sum(),
    "unlikelihood": lambda x: log(1 - softmax(x * 0.125)),
    "an inverse probability": lambda x: op.Reciprocal(sigmoid(x * 0.125)),
    "a degree": lambda x: op.Reciprocal(op.Sqrt(sigmoid(x * 0.125).sum())),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_each_spelling_is_cured(name):
    model, feeds = sketch(HAZARDS[name]), {"x": extreme_rows(F32, masked=False)}
    expected = truth(model, feeds)
    assert not is_right(run(model, feeds)[0], expected[0]).all()
    for other in (respelled(model, spelling) for spelling in SPELLINGS):
        assert_all_right(run(rewritten(other).model, feeds), expected, feeds)


def test_the_complement_of_a_log_softmax_that_is_picked(mode):
    def unlikelihood(x):
        return log(1 - exp(op.Gather(op.LogSoftmax(x), [0], axis=1)))

    assert_fixed(sketch(unlikelihood, shape=(1, 3)), {"x": row(30, 0, -2)}, mode)
