"""Runs a model before and after the rewrite, and judges both against mpmath."""

import numpy as np
import onnx
import onnxruntime
import pytest
from sketch import op_types
from truth import truth

import onnx_stable
from onnx_stable._graph.graph import Graph
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper

CPU = "CPUExecutionProvider"
# Relative and absolute.
TOLERANCE = {"float16": (2e-3, 1e-4), "float32": (1e-5, 1e-6), "float64": (1e-12, 1e-14)}


def session(model, provider=CPU, library=False, optimize=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library:
        options.register_custom_ops_library(str(onnx_stable.library_path()))
    if provider != CPU:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        provider = (provider, {"use_tf32": "0"})  # whose products keep only ten bits
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [provider])


def run(model, feeds, provider=CPU, library=False, optimize=True):
    return session(model, provider, library, optimize).run(None, feeds)


def run_original(model, feeds, provider=CPU):
    """With half-precision intermediates really stored, which the CPU provider would skip."""
    if provider != CPU:
        try:
            return run(model, feeds, provider)
        except Exception as error:
            pytest.skip(f"the original does not run on {provider} alone: {error}")
    if all(array.dtype != np.float16 for array in feeds.values()):
        return run(model, feeds, optimize=False)
    return run_node_by_node(model, feeds)


def skip_if_held_to_float32(model, dtype, provider):
    if provider != CPU and dtype == np.float64 and "Softmax" in op_types(model):
        pytest.skip("on CUDA the model's own float64 Softmax has float32's digits")


def stepper(model, library=False):
    runtime = Runtime(library=onnx_stable.library_path() if library else None)
    return Stepper(Graph(model), runtime)


def run_node_by_node(model, feeds, library=False):
    return stepper(model, library).run(feeds)


def rewritten(model, mode="standard", **options):
    """Rewrite, and hold the result to the promises that need no run."""
    before = model.SerializeToString()
    result = onnx_stable.rewrite(model, mode=mode, **options)
    assert model.SerializeToString() == before
    after = result.model.SerializeToString()
    assert (after == before) == (not result.sites)
    assert onnx_stable.rewrite(model, mode=mode, **options).model.SerializeToString() == after
    assert (
        onnx_stable.rewrite(result.model, mode=mode, **options).model.SerializeToString() == after
    )
    for part in ("input", "output", "initializer"):
        assert getattr(result.model.graph, part) == getattr(model.graph, part)
    imports = [each for each in model.opset_import if each.domain != "onnx_stable"]
    assert result.model.opset_import[: len(imports)] == imports
    assert result.model.metadata_props == model.metadata_props
    if _passes_checker(model):
        onnx.checker.check_model(_typed(result.model))
    return result


def _typed(model):
    """The checker insists on declared outputs, which sketches leave out."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for value in (*copy.graph.input, *copy.graph.output):
        value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or 1
        value.type.tensor_type.shape.SetInParent()
    return copy


def _passes_checker(model):
    try:
        onnx.checker.check_model(_typed(model))
    except onnx.checker.ValidationError:
        return False
    return True


def runs_of(result, feeds, mode, provider=CPU):
    """The rewritten model's outputs, in each way that it can be run."""
    if provider != CPU:
        yield run(result.model, feeds, provider, library=mode == "custom")
        return
    for library in (False, True) if mode == "custom" else (False,):
        yield run(result.model, feeds, library=library)
        if any(array.dtype == np.float16 for array in feeds.values()):
            yield run_node_by_node(result.model, feeds, library)


def is_right(got, want, rtol=None, atol=None, slack=0.0):
    """Elementwise. What is too large for the type is right as an infinity."""
    assert got.shape == want.shape
    if got.dtype.kind != "f":
        return got == want
    default_rtol, default_atol = TOLERANCE[got.dtype.name]
    rtol, atol = rtol or default_rtol, default_atol if atol is None else atol
    with np.errstate(all="ignore"):
        error = np.abs(got.astype(np.float64) - want)
        close = np.isfinite(want) & (error <= rtol * np.abs(want) + atol + slack)
        farthest = want * (1 + rtol) + np.copysign(slack, got.astype(np.float64))
        overflows = np.isinf(got) & (got == farthest.astype(got.dtype))
        return close | overflows | (got == want.astype(got.dtype)) | np.isnan(want + slack * 0)


def assert_all_right(outputs, expected, feeds, **tolerance):
    for got, want in zip(outputs, expected, strict=True):
        wrong = np.argwhere(np.atleast_1d(~is_right(got, want, **tolerance)))
        assert not len(wrong), describe(wrong, np.atleast_1d(got), np.atleast_1d(want), feeds)


def describe(wrong, got, want, feeds):
    at = tuple(wrong[0])
    rows = {name: a[at[0]] if a.ndim and len(a) == len(got) else a for name, a in feeds.items()}
    return f"{len(wrong)} wrong; at {at} got {got[at]!r}, not {want[at]!r}, from {rows}"


def assert_fixed(
    model, feeds, mode, provider=CPU, *, like=None, enable=(), loads=True, **tolerance
):
    """The original is wrong somewhere and the rewrite nowhere. `like` is an equal, flat model."""
    expected = truth(like or model, feeds)
    assert np.mean([np.isnan(want).mean() for want in expected if want.size] or [0]) < 0.5
    if loads:
        before = run_original(model, feeds, provider)
        # CUDA gets some right as they are: its Sigmoid has a tail, and its MatMul takes in a scale.
        assert provider != CPU or not all(
            is_right(*pair, **tolerance).all() for pair in zip(before, expected, strict=True)
        )
    result = rewritten(model, mode, enable=enable)
    for outputs in runs_of(result, feeds, mode, provider):
        assert_all_right(outputs, expected, feeds, **tolerance)
    return result


def assert_kept(model, feeds, mode, **tolerance):
    expected = truth(model, feeds)
    assert_all_right(run(model, feeds), expected, feeds, **tolerance)
    for enable in ([], ["all"]):
        fixed = rewritten(model, mode, enable=enable).model
        assert_all_right(run(fixed, feeds), expected, feeds, **tolerance)


def assert_right_or_as_it_was(model, feeds, mode, cured):
    """The original is wrong in the cured places, and not finite in the others that are wrong."""
    (before,), (true,) = run(model, feeds), truth(model, feeds)
    assert not is_right(before, true)[cured].any() and not np.isfinite(before[~cured]).all()
    result = rewritten(model, mode)
    for (after,) in runs_of(result, feeds, mode):
        assert is_right(after, true)[cured].all()
        is_kept = (after == before) | (np.isnan(after) & np.isnan(before))
        assert (is_right(after, true) | is_kept).all()
    return result


def every_exponent(dtype, count=200):
    """Both signs of every size, the ends of the range, and the stretch where exp gives out."""
    limits = np.finfo(dtype)
    powers = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1, count).round()
    sizes = np.ldexp(np.random.default_rng(0).uniform(1, 1.99, count), powers.astype(int))
    edge = np.log(float(limits.max))
    sizes = np.concatenate(
        [sizes, np.linspace(0, 1.3 * edge, 41), [limits.max, limits.tiny, np.inf]]
    )
    return np.concatenate([sizes, -sizes]).astype(dtype)


def extreme_rows(dtype, seed=0, masked=True):
    """Rows of six logits: ordinary, spread, huge, tiny, tied and masked."""
    far = 8 if dtype == np.float64 else 0.25 if dtype == np.float16 else 1
    rows = [
        [0.25, -1.25, 2.0, 0.75, -0.5, 1.5],
        [120, 0, -3, 4.5, 60, 118],
        [500, 499, 497.5, 380, 501, 490],
        [-300, -301.5, -420, -299, -310, -305],
        [-20, -17, 17, 20, 95, -95],
        [200, 200, 200, -200, 200, 199],
        [-150, -2, -130, -1, 3, -110],
    ]
    rng = np.random.default_rng(seed)
    rows = np.array(rows) * [[1], *[[far]] * 6]
    if seed:
        rows = rng.permuted(rows, axis=1) + rng.integers(-12, 12, rows.shape) / 4
    if masked:
        rows[-1, [0, 3]] = -np.inf
    return rows.astype(dtype)
