"""The run of both whole models, and the inputs for it."""

import numpy as np
import onnxruntime
import pytest
from verify.handmade import LOG_SIGMOID, LOG_SIGMOID_FIXED, model

from onnx_stable import InputError, verify
from onnx_stable._run.interpreter import Interpreter

BEFORE, AFTER = model(LOG_SIGMOID), model(LOG_SIGMOID_FIXED)


def behind(head, **types):
    """The naive and the fixed model, each reading h from the same nodes."""
    return [
        model(head + tail.replace("(x)", "(h)"), **types)
        for tail in (LOG_SIGMOID, LOG_SIGMOID_FIXED)
    ]


def test_a_wrong_number_in_a_row_that_arrives_masked_fails():
    shares = "e = Exp(x)\n t = ReduceSum(e)\n"
    naive = model(shares + "l = Log(t)\n y = Sub(x, l)")
    stable = "m = ReduceMax(x)\n d = Sub(x, m)\n e = Exp(d)\n t = ReduceSum(e)\n l = Log(t)\n"
    rounded, exact = (
        model(stable + end) for end in ("s = Add(l, m)\n y = Sub(x, s)", "y = Sub(d, l)")
    )
    padded = {"x": np.full((1, 6), -1e9, np.float32)}
    (failure,) = verify(naive, rounded, inputs=padded).model.failures
    assert "the true value is -1.791759, before inf, after 0" in failure
    assert verify(naive, exact, inputs=padded).model.failures == ()


def test_given_inputs_show_what_the_fix_does_to_outputs_and_sites():
    x = np.array([[-200, -100, 0, 1, 2, 3]], np.float32)
    result = verify(BEFORE, AFTER, inputs={"x": x})
    assert result.passed
    for seen in (result.model.outputs[0], result.sites[0].occurrences[0]):
        assert (seen.non_finite_before, seen.non_finite_after) == (2, 0)


def test_an_empty_input_still_lets_the_site_be_judged():
    result = verify(BEFORE, AFTER, inputs={"x": np.zeros((0, 6), np.float32)})
    assert result.passed
    assert result.sites[0].judgement.judged > 1000


@pytest.mark.parametrize(
    "head",
    [
        "r = RandomNormalLike(x) h = Add(x, r) ",
        "r = Constant<value = float {0.5}>() t = Constant<value = bool {1}>() "
        "h = Dropout(x, r, t) ",
    ],
)
def test_random_operators_draw_the_same_numbers_in_both(head):
    result = verify(*behind(head))
    assert result.passed
    assert result.model.outputs[0].largest_difference < 1e-5


def test_integer_inputs_and_sizes_that_are_sums_are_generated():
    table = np.arange(12, dtype=np.float32).reshape(2, 6)
    types = {
        "inputs": 'int64[a] ids, float[b, 6] past, float["a + b", 6] extra',
        "outputs": "float[?, 6] y",
    }
    head = "e = Gather(table, ids) c = Concat<axis = 0>(past, e) h = Add(c, extra) "
    result = verify(*behind(head, table=table, **types))
    assert result.passed
    assert result.model.outputs[0].elements == 24


def test_other_sizes_are_tried_when_the_first_do_not_fit():
    types = {"inputs": "float[?, ?] x, float[?, ?] w", "outputs": "float[?, ?] y"}
    assert verify(*behind("h = MatMul(x, w) ", **types)).model.outputs


def test_a_model_that_cannot_run_says_so_and_its_sites_are_still_judged():
    pair = behind("h = vendor.Secret(x) ")
    for each in pair:
        each.opset_import.add(domain="vendor", version=1)
        each.graph.value_info.append(each.graph.input[0])
        each.graph.value_info[0].name = "h"
    result = verify(*pair)
    assert [site.verdict for site in result.sites] == ["passed"]
    assert "not compared" in result.model.notes[0]


def test_a_rewritten_model_that_does_not_load_fails():
    broken = model(LOG_SIGMOID_FIXED)
    broken.ir_version = 99
    assert not verify(BEFORE, broken).passed


def test_a_changed_interface_fails():
    result = verify(BEFORE, model(LOG_SIGMOID_FIXED, inputs="float[2, 6] x"))
    assert result.model.failures == (
        "the inputs changed from x: float32[N, 6] to x: float32[2, 6]",
    )


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        ({"z": np.zeros((1, 6), np.float32)}, "no input named 'z'"),
        ({}, "'x' is missing"),
        ({"x": np.full((1, 6), 1e300)}, "'x' is float64"),
        ({"x": np.zeros((1, 5), np.float32)}, "has shape [1, 5]"),
        ({"x": np.zeros(6, np.float32)}, "has shape [6]"),
    ],
)
def test_wrong_inputs_are_answered_with_what_the_model_expects(tmp_path, arrays, problem):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(InputError) as raised:
        verify(BEFORE, AFTER, inputs=tmp_path / "in.npz")
    assert problem in str(raised.value)
    assert str(raised.value).endswith("the model expects x: float32[N, 6]")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_inputs_are_never_loaded(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([Touch(tmp_path / "ran")], object))
    with pytest.raises(InputError, match="pickled"):
        verify(BEFORE, AFTER, inputs=tmp_path / "in.npz")
    assert not (tmp_path / "ran").exists()


def test_unreadable_input_files(tmp_path):
    np.save(tmp_path / "bare.npy", np.zeros(3))
    np.savez(tmp_path / "cut.npz", x=np.zeros((9, 6), np.float32))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:200])
    for name, problem in (
        ("none.npz", "cannot read"),
        ("bare.npy", "has shape"),
        ("cut.npz", "damaged"),
    ):
        with pytest.raises(InputError, match=problem):
            verify(BEFORE, AFTER, inputs=tmp_path / name)


def test_inputs_that_the_original_refuses_are_bad_input():
    pair = behind("h = Gather(x, i) ", inputs="float[N, 6] x, int64[M] i")
    with pytest.raises(InputError, match="does not run on the given inputs"):
        verify(*pair, inputs={"x": np.zeros((2, 6), np.float32), "i": np.array([7])})


def test_a_missing_cuda_provider_is_an_error_and_no_silent_cpu_run(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match="onnxruntime-gpu"):
        verify(BEFORE, AFTER, provider="cuda")


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="GPU")
def test_a_cuda_provider_that_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="cannot use the GPU"):
        verify(BEFORE, AFTER, provider="cuda")


def test_a_rewritten_model_that_never_ends_fails(monkeypatch):
    monkeypatch.setattr(Interpreter, "most_iterations", 50)

    def looped(trips):
        return model(f"""n = Constant<value = int64 {{3}}>() y = Loop({trips}, "", x) <body =
            g (int64 i, bool c, float[N, 6] v) => (bool d, float[N, 6] w)
            {{ d = Identity(c) w = Neg(v) }}>""")

    assert "more than 50 times" in verify(looped("n"), looped('""')).model.failures[0]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("y = Log(x, x)", "cannot have 2 inputs"),
        ("y = Cast(x)", "lacks its attribute to"),
        ("y = Log(x) y = Exp(x)", "defines 'y' twice"),
        ("y = Log(q)", "which no input, initializer or node provides"),
        ("p = Exp(y) y = Log(p)", "cycle"),
    ],
)
def test_a_malformed_model_is_bad_input(body, problem):
    with pytest.raises(InputError, match=problem):
        verify(BEFORE, model(body))
