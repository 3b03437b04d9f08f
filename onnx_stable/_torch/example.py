"""A module with its example arguments: calling it and exporting it, without changing either."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.distributions import Distribution
from torch.export.graph_signature import ConstantArgument
from torch.utils._pytree import tree_leaves, tree_map_only

from onnx_stable._errors import InputError
from onnx_stable._graph.values import Array
from onnx_stable._torch.translations import TRANSLATIONS

_REFUSED = {
    "f": "call `save(path)` on the result",
    "optimize": "the exporter's optimiser deletes small epsilons, so it stays off",
    "dynamo": "for the older exporter, export to a file and `rewrite` that",
}


class Example:
    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"expected a torch.nn.Module, not {type(module).__name__}")
        self._module, self._arguments = module, (args, kwargs)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(each, each.training) for each in self._module.modules()]
        self._module.eval()
        validates = Distribution._validate_args
        Distribution.set_default_validate_args(False)  # no export can branch on the data
        try:
            yield
        finally:
            Distribution.set_default_validate_args(validates)
            for each, was_training in modes:
                each.training = was_training

    def export(self, options: dict[str, Any]) -> Any:
        known = inspect.signature(torch.onnx.export).parameters
        for name in options:
            if name in _REFUSED or name not in known:
                remedy = _REFUSED.get(name, "neither `rewrite` nor `torch.onnx.export` has it")
                raise InputError(f"export_torch takes no `{name}`: {remedy}")
        args, kwargs = tree_map_only(torch.Tensor, _copied, self._arguments)
        settings = {"verbose": False, **options, "dynamo": True, "optimize": False}
        own = options.get("custom_translation_table") or {}
        settings["custom_translation_table"] = {**TRANSLATIONS, **own}
        try:
            return torch.onnx.export(self._module, args, kwargs=kwargs, **settings)
        except Exception as error:
            root: BaseException = error
            while root.__cause__:
                root = root.__cause__
            cause = str(root).strip().partition("\n")[0]
            raise InputError(f"PyTorch cannot export the module: {cause}") from error

    def feeds(self, program: Any) -> dict[str, Array]:
        specs = program.exported_program.graph_signature.input_specs
        names = (each.name for each in program.model.graph.inputs if each.const_value is None)
        return dict(zip(names, _ports(self._arguments, specs, "USER_INPUT"), strict=True))

    def outputs(self, program: Any, in_float64: bool = False) -> list[Array]:
        """From copies, since a module may write to its arguments and buffers."""
        module, convert = self._module, _doubled if in_float64 else _copied
        state = [*module.named_buffers(), *(module.named_parameters() if in_float64 else ())]
        replaced = {name: convert(tensor) for name, tensor in state}
        args, kwargs = tree_map_only(torch.Tensor, convert, self._arguments)
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64 if in_float64 else default)
            with torch.no_grad():
                results = torch.func.functional_call(module, replaced, args, kwargs)
        except Exception as error:
            raise InputError(f"the module does not run on these arguments: {error}") from error
        finally:
            torch.set_default_dtype(default)
        return _ports(results, program.exported_program.graph_signature.output_specs, "USER_OUTPUT")


def _copied(tensor: Any) -> Any:
    return tensor.detach().clone()


def _doubled(tensor: Any) -> Any:
    return tensor.detach().to(torch.float64 if tensor.is_floating_point() else None, copy=True)


def _array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach().cpu().resolve_conj()
    if value.dtype == torch.bfloat16:
        return np.asarray(value.float().numpy().astype(ml_dtypes.bfloat16))
    return np.asarray((torch.view_as_real(value) if value.is_complex() else value).numpy())


def _ports(tree: Any, specs: list[Any], kind: str) -> list[Array]:
    """The leaves that became inputs or outputs of the graph; the others are constants in it."""
    users = (spec for spec in specs if spec.kind.name == kind)
    pairs = zip(tree_leaves(tree), users, strict=True)
    return [_array(leaf) for leaf, spec in pairs if not isinstance(spec.arg, ConstantArgument)]
