"""Olive passes for `rewrite`, `repair` and `half`.

Olive finds a pass through its package configuration. Give `package_config()` to `olive.run`, or the
output of `python -m onnx_stable.olive` to `olive run --package-config`.
"""

from __future__ import annotations

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from olive.common.config_utils import validate_config
from olive.data.config import DataConfig
from olive.model import ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.package_config import OlivePackageConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

from onnx_stable import _api
from onnx_stable._errors import InputError

__all__ = ["OnnxStableHalf", "OnnxStableRepair", "OnnxStableRewrite", "package_config"]

_LOG = logging.getLogger("olive.onnx_stable")  # under Olive's, so that its log level applies
_SAMPLES = {
    "inputs": (str | list[str] | None, None, "Sample files or folders, as --inputs takes them"),
    "data_config": (DataConfig | dict[str, Any] | None, None, "Samples from a data loader"),
}
_JUDGING: dict[str, Any] = {
    "on": (str, "cpu", "The runtime on which the result has to be right"),
    "max_error": (float | None, None, "The error that any element may have"),
    "keep": (list[str], [], "Nodes to leave as they are"),
}


def package_config() -> dict[str, Any]:
    """Olive's own package configuration, with these passes added."""
    default = Path(OlivePackageConfig.get_default_config_path())
    config: dict[str, Any] = json.loads(default.read_text(encoding="utf-8"))
    for name in __all__[:-1]:
        config["passes"][name] = {
            "module_path": f"onnx_stable.olive.{name}",
            "supported_providers": ["*"],
            "supported_accelerators": ["*"],
            "supported_precisions": ["fp16" if name == "OnnxStableHalf" else "*"],
        }
    return config


class OnnxStableRewrite(Pass):  # type: ignore[misc]
    """Replace numerically naive subgraphs with stable ones."""

    @classmethod
    def _default_config(cls, accelerator_spec: Any) -> dict[str, Any]:
        return _parameters(
            mode=(str | None, None, "standard or custom"),
            enable=(list[str], [], "Opt-in rules to add, or all"),
            disable=(list[str], [], "Rules to leave out"),
            only=(list[str], [], "The sites to rewrite"),
            skip=(list[str], [], "The sites to leave alone"),
            no_control_flow=(bool, False, "Emit no If"),
            verify=(bool, False, "Fail unless every site verifies"),
            keep_verified=(bool, False, "Leave alone the sites that do not verify"),
            **_SAMPLES,
        )

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        with _samples(model, config) as inputs:
            result = _api.rewrite(model.model_path, inputs=inputs, **_options(self, config))
        for site in result.sites:
            _LOG.info("rewritten %s at %s", site.rule, site.output)
        for left in result.skipped:
            _LOG.info("left alone %s at %s: %s", left.rule, left.output, left.reason)
        return _saved(result, model, output_model_path)


class OnnxStableRepair(Pass):  # type: ignore[misc]
    """Cure what goes wrong on a runtime, and fail unless the result is accurate."""

    @classmethod
    def _default_config(cls, accelerator_spec: Any) -> dict[str, Any]:
        return _parameters(**_JUDGING, **_SAMPLES)

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        with _samples(model, config) as inputs:
            result = _api.repair(model.model_path, inputs, **_options(self, config))
        for change in result.changes:
            _LOG.info("%s: %s, at %s", change.kind, change.action, ", ".join(change.nodes))
        if not result.passed:
            reasons = (f"at {d.values[-1]} {d.account}; {d.advice}" for d in result.departures)
            raise InputError(
                f"the model is not repaired: {'; '.join([*reasons, *result.warnings])}"
            )
        return _saved(result, model, output_model_path)


class OnnxStableHalf(Pass):  # type: ignore[misc]
    """Convert to half precision, repair the ranges, and fail unless the result is accurate."""

    @classmethod
    def _default_config(cls, accelerator_spec: Any) -> dict[str, Any]:
        return _parameters(
            to=(str, "float16", "float16 or bfloat16"),
            io=(list[str], [], "Inputs and outputs that get that type too"),
            **_JUDGING,
            **_SAMPLES,
        )

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        with _samples(model, config) as inputs:
            result = _api.half(model.model_path, inputs, **_options(self, config))
        _LOG.info("the error against float32 is %.1e on %d samples", result.error, result.samples)
        return _saved(result, model, output_model_path)


def _options(step: Any, config: Any) -> dict[str, Any]:
    return {name: getattr(config, name) for name in step._default_config(None).keys() - _SAMPLES}


def _parameters(**table: tuple[Any, Any, str]) -> dict[str, Any]:
    return {
        name: PassConfigParam(type_=kind, default_value=default, description=description)
        for name, (kind, default, description) in table.items()
    }


@contextmanager
def _samples(model: Any, config: Any) -> Iterator[list[str] | None]:
    """A loader's batches wait on disk, so that memory does not grow with their number."""
    if not isinstance(model, ONNXModelHandler):
        raise InputError(f"expected an ONNX model, not a {type(model).__name__}; convert it first")
    if model.external_initializers_file_name or model.constant_inputs_file_name:
        raise InputError("this model's adapters are in a file of their own; extract them later")
    paths = [config.inputs] if isinstance(config.inputs, str) else list(config.inputs or ())
    with tempfile.TemporaryDirectory(prefix="onnx-stable-") as folder:
        if config.data_config:
            container = validate_config(config.data_config, DataConfig).to_data_container()
            reader = container.create_calibration_dataloader(
                model_path=model.model_path, io_config=model.io_config
            )
            for at, feeds in enumerate(iter(reader.get_next, None)):
                paths.append(str(Path(folder, f"batch_{at}.npz")))
                np.savez(paths[-1], **feeds)
        yield paths or None


def _saved(result: Any, original: Any, target: str) -> Any:
    path = Path(resolve_onnx_path(target, Path(original.model_path).name))
    result.save(path)
    for warning in result.warnings:
        _LOG.warning(warning)
    settings = {
        "inference_settings": original.inference_settings,
        "use_ort_extensions": original.use_ort_extensions,
    }
    if len(list(path.parent.iterdir())) > 1:  # Olive copies data files only with their folder
        return ONNXModelHandler(path.parent, onnx_file_name=path.name, **settings)
    return ONNXModelHandler(path, **settings)


if __name__ == "__main__":
    print(json.dumps(package_config(), indent=2))
