"""From a PyTorch module to a rewritten model that agrees with it. PyTorch is imported on use."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from onnx_stable import _api, _native
from onnx_stable._errors import InputError

if TYPE_CHECKING:
    from onnx_stable._repair.repaired import Repaired


def export_torch(
    module: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> _api.Result | Repaired:
    """Export a module with its epsilons intact, rewrite it, and compare it with the module.

    Args:
        module: A `torch.nn.Module`. It is exported in evaluation mode, and is left as it was.
        args: A tuple of example arguments, or one tensor.
        kwargs: Example keyword arguments.
        options: Those of `rewrite`, such as `mode` and `verify`, and those of `torch.onnx.export`,
            such as `dynamic_shapes` and `input_names`. With `repair=True`, those of `repair` take
            the place of `rewrite`'s, and `inputs` defaults to the example arguments.

    Returns:
        What `rewrite` or `repair` returns.

    Raises:
        InputError: PyTorch cannot export the module, the result does not compute what the module
            does on these arguments, or torch, onnxscript or onnxruntime is not installed.
    """
    for package in ("torch", "onnxscript"):
        if not find_spec(package):
            raise InputError(f"export_torch needs {package}: run `pip install torch onnxscript`")
    _native.import_onnxruntime()
    from onnx_stable._torch.agreement import Agreement
    from onnx_stable._torch.example import Example

    example = Example(module, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    mend: Any = _api.repair if options.pop("repair", False) else _api.rewrite
    names = inspect.signature(mend).parameters.keys() - {"model"}
    ours = {name: options.pop(name) for name in names.intersection(options)}
    with example.evaluating():
        program = example.export(options)
        if mend is _api.repair:
            ours.setdefault("inputs", example.feeds(program))
        result: _api.Result | Repaired = mend(program, **ours)
        result.warnings += Agreement(example, program, _api.source_of(result)).doubts()
    return result
