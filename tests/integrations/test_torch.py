"""export_torch and ONNXProgram. Skipped without PyTorch; .ci/integrations installs it."""

import copy
import math

import mpmath as mp
import numpy as np
import onnxruntime as ort
import pytest
from test_formulas import true_gammainc, true_ndtri

import onnx_stable

torch = pytest.importorskip("torch")
onnxscript = pytest.importorskip("onnxscript")
F = torch.nn.functional
CANCELLING = [1e6, 2.0], [0.5, 3e7]


def module_of(function):
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})()


def unary(function):
    """The exporter needs a signature, which PyTorch's own functions lack."""
    return module_of(lambda x: function(x))


def run(result, *arrays):
    session = ort.InferenceSession(result.model.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def test_an_epsilon_survives_the_export():
    module = module_of(lambda x: (x - x.mean()) / (x.std() + 1e-8))
    result = onnx_stable.export_torch(module, (torch.arange(8.0),))
    assert run(result, np.full(8, 3, np.float32))[0].tolist() == [0] * 8


def test_options_reach_the_exporter_and_the_rewrite(mode):
    result = onnx_stable.export_torch(
        module_of(lambda x: F.logsigmoid(x)),
        torch.tensor([-200.0, 0, 20]),
        mode=mode,
        verify=True,
        input_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
    )
    assert [site.rule for site in result.sites] == ["log-sigmoid"]
    assert result.verification.passed and not result.warnings
    assert result.model.graph.input[0].name == "logits"
    assert bool(result.model.functions) == (mode == "custom")
    x = np.float32([-300, -18, 1, 30])
    np.testing.assert_allclose(run(result, x)[0], -np.logaddexp(0, -x.astype(float)), 1e-6)


@pytest.mark.parametrize("x", [16.5, 30.0, 900.0])
def test_a_module_that_is_itself_naive_is_no_mismatch(x):
    module = module_of(lambda x: torch.log(1 - torch.sigmoid(x)))
    result = onnx_stable.export_torch(module, torch.tensor([0, x]))
    assert "the module itself overflows or loses accuracy" in result.warnings[0]
    np.testing.assert_allclose(run(result, np.float32([0, x]))[0], -np.logaddexp(0, [0, x]), 1e-6)


def test_an_export_that_computes_something_else_is_refused():
    module = module_of(lambda x: F.logsigmoid(x) + (0 if torch.compiler.is_exporting() else 0.01))
    with pytest.raises(onnx_stable.InputError, match=r"does not compute.*2 of 2 values"):
        onnx_stable.export_torch(module, torch.tensor([-1.0, 1.0]))


def test_nested_arguments_constants_and_keywords_are_matched():
    def function(pair, factor, nothing, *, b, a):
        return {"difference": (pair[0] - pair[1]) * factor, "none": nothing, "rest": (a / b, a > b)}

    one, two, three, four = (torch.full((2,), n) for n in (1.0, 2.0, 3.0, 4.0))
    arguments = ([one, two], 3, None), {"a": three, "b": four}
    result = onnx_stable.export_torch(module_of(function), *arguments)
    assert len(result.model.graph.input) == 4 and not result.warnings


def test_the_module_and_the_arguments_stay_as_they_were():
    layers = [torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(4), torch.nn.Dropout().eval()]
    module, x = torch.nn.Sequential(*layers), torch.linspace(-1, 1, 12).reshape(3, 4)
    state, given = copy.deepcopy(module.state_dict()), x.clone()
    result = onnx_stable.export_torch(module, x)
    assert [each.training for each in module.modules()] == [True, True, True, False]
    torch.testing.assert_close((module.state_dict(), x), (state, given), rtol=0, atol=0)
    np.testing.assert_allclose(run(result, x.numpy())[0], np.maximum(x.numpy(), 0), 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_types(dtype):
    x = torch.tensor([-200.0, 1.0], dtype=getattr(torch, dtype))
    result = onnx_stable.export_torch(module_of(lambda x: F.logsigmoid(x)), x)
    assert len(result.sites) == 1 and not result.warnings


def test_random_numbers_are_not_compared():
    result = onnx_stable.export_torch(module_of(lambda x: x + torch.rand_like(x)), torch.ones(3))
    assert "not compared" in result.warnings[0]


@pytest.mark.parametrize(
    ("module", "options", "phrase"),
    [
        (torch.exp, {}, "expected a torch.nn.Module"),
        (torch.nn.ReLU(), {"optimize": True}, "deletes small epsilons"),
        (torch.nn.ReLU(), {"opset": 18}, "takes no `opset`"),
        (torch.nn.Linear(5, 5), {}, "PyTorch cannot export"),
        (unary(torch.special.airy_ai), {}, "No ONNX function.*airy_ai"),
    ],
)
def test_bad_usage_names_the_cause(module, options, phrase):
    with pytest.raises(onnx_stable.InputError, match=phrase):
        onnx_stable.export_torch(module, torch.ones(3), **options)


def test_rewrite_takes_an_onnx_program():
    program = torch.onnx.export(torch.nn.LogSigmoid().eval(), (torch.ones(1),), verbose=False)
    before = program.model_proto
    assert not onnx_stable.check(program).passed
    assert run(onnx_stable.rewrite(program), np.float32([-200]))[0].tolist() == [-200]
    assert program.model_proto == before


SPECIAL = {
    "lgamma": (torch.lgamma, lambda x: mp.loggamma(x).real, [-7.5, -0.25, 1e-30, 1.5, 1e20]),
    "digamma": (torch.digamma, mp.digamma, [-7.25, 1e-30, 1.5, 1e20]),
    "erfinv": (torch.erfinv, mp.erfinv, [-0.9999999, 1e-30, 0.5]),
    "ndtri": (torch.special.ndtri, true_ndtri, [1e-37, 0.3, 0.9999999]),
    "quantile": (
        lambda p: torch.erfinv(2 * p - 1),
        lambda p: true_ndtri(p) / mp.sqrt(2),
        [1e-37, 1e-9, 0.9],
    ),
    "gammainc": (lambda x: torch.igamma(x, 2 * x), lambda x: true_gammainc(x, 2 * x), [0.1, 9]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "quantile")) for n in SPECIAL]
)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_special_functions_export(name, dtype):
    function, true, points = SPECIAL[name]
    x = np.array(points, dtype)
    result = onnx_stable.export_torch(unary(function), torch.full_like(torch.tensor(x), 0.25))
    assert not result.warnings and {node.domain for node in result.model.graph.node} == {""}
    with mp.workprec(120):
        expected = [float(true(mp.mpf(float(each)))) for each in x]
    np.testing.assert_allclose(run(result, x)[0], expected, 16 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize(("given", "gives"), [("int64", "float32"), ("float16", "float16")])
def test_special_functions_take_the_types_that_pytorch_does(given, gives):
    x = np.array([1, 5, 100], given)
    (got,) = run(onnx_stable.export_torch(unary(torch.lgamma), torch.tensor(x)), x)
    assert got.dtype == gives
    np.testing.assert_allclose(got, [math.lgamma(n) for n in x], 2 * np.finfo(gives).eps)


def test_a_translation_of_the_callers_comes_first():
    table = {torch.ops.aten.lgamma.default: lambda x: onnxscript.opset18.Sub(x, x)}
    module, x = unary(torch.lgamma), torch.ones(1)
    result = onnx_stable.export_torch(module, x, custom_translation_table=table)
    assert [node.op_type for node in result.model.graph.node] == ["Sub"]


def log_beta(a, b):
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


@pytest.mark.slow
def test_a_tail_that_is_lost_beside_a_table_of_ours_is_reported():
    module = unary(lambda x: 1 - torch.igamma(x * 0.125, x))
    result = onnx_stable.export_torch(module, torch.tensor([30.0]))
    assert "not as accurate as float64" in result.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("in_float32", [False, True], ids=["as given", "with a type of its own"])
def test_a_difference_that_cancels_is_reported(in_float32):
    def function(a, b):
        return log_beta(a, b) @ torch.eye(2, dtype=torch.float32 if in_float32 else a.dtype)

    result = onnx_stable.export_torch(module_of(function), tuple(map(torch.tensor, CANCELLING)))
    assert "not as accurate as float64" in result.warnings[0]


@pytest.mark.slow
def test_repair_cures_a_difference_that_cancels():
    arguments = tuple(map(torch.tensor, CANCELLING))
    result = onnx_stable.export_torch(module_of(log_beta), arguments, repair=True, max_error=1e-5)
    assert result.passed and result.changes
    assert ["the module itself" in warning for warning in result.warnings] == [True]
    a, b = np.float32([3e6, 12]), np.float32([0.75, 4e5])
    expected = [float(mp.log(mp.beta(*map(float, pair)))) for pair in zip(a, b, strict=True)]
    np.testing.assert_allclose(run(result, a, b)[0], expected, 1e-5)


def test_repair_takes_the_place_of_the_rewrite(tmp_path):
    module, x = torch.nn.LogSigmoid(), torch.tensor([-200.0, 20])
    result = onnx_stable.export_torch(module, x, repair=True, input_names=["logits"])
    assert result.passed and result.changes and not result.warnings
    result.save(tmp_path / "model.onnx")
    (got,) = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"logits": x.numpy()})
    np.testing.assert_allclose(got, -np.logaddexp(0, [200, -20]), 1e-6)
    with pytest.raises(onnx_stable.InputError, match="takes no `mode`"):
        onnx_stable.export_torch(module, x, repair=True, mode="custom")


A, B, Z = [0.3, 1.5, 7, 40], [0.8, 2.5, 3, 25], [-2, 0.1, 1, 4]
P, SHARES, COUNTS = [0.1, 0.4, 0.7, 0.95], [0.1, 0.2, 0.3, 0.4], [0, 1, 3, 20]
# The parameters, a value, and the methods that need a special function.
FAMILIES = {
    "Beta": ((A, B), P, "log_prob entropy"),
    "Binomial": (([10, 11, 13, 30], P), COUNTS, "log_prob"),
    "Chi2": ((A,), B, "log_prob entropy cdf"),
    "Dirichlet": ((A,), SHARES, "log_prob entropy"),
    "FisherSnedecor": ((A, B), P, "log_prob"),
    "Gamma": ((A, B), P, "log_prob entropy cdf"),
    "HalfNormal": ((A,), P, "icdf"),
    "InverseGamma": ((A, B), B, "log_prob entropy cdf"),
    "Kumaraswamy": ((A, B), P, "entropy"),
    "LKJCholesky": ((2, 1.5), [[1, 0], [0.6, 0.8]], "log_prob"),
    "LogNormal": ((Z, P), P, "icdf"),
    "Multinomial": ((24, SHARES), COUNTS, "log_prob"),
    "NegativeBinomial": ((A, P), COUNTS, "log_prob"),
    "Normal": ((Z, B), P, "icdf"),
    "Poisson": ((A,), COUNTS, "log_prob"),
    "RelaxedOneHotCategorical": ((0.5, SHARES), SHARES[::-1], "log_prob"),
    "StudentT": ((A, Z, B), P, "log_prob entropy"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "Poisson")) for n in FAMILIES]
)
def test_distributions_export_and_agree_with_float64(name):
    parameters, value, methods = FAMILIES[name]

    def function(value, *parameters):
        family = getattr(torch.distributions, name)(*parameters)
        return [getattr(family, m)(*[value] * (m != "entropy")) for m in methods.split()]

    def tensors(dtype):
        given = (value, *parameters)
        return tuple(x if isinstance(x, int) else torch.tensor(x, dtype=dtype) for x in given)

    result = onnx_stable.export_torch(module_of(function), tensors(torch.float32))
    assert not result.warnings and torch.distributions.Distribution._validate_args
    arrays = [x.numpy() for x in tensors(torch.float32) if torch.is_tensor(x)]
    for got, expected in zip(run(result, *arrays), function(*tensors(torch.float64)), strict=True):
        np.testing.assert_allclose(got, expected, 1e-4)
