"""Whether onnxruntime accepts a model, found out without reading its weights."""

from __future__ import annotations

import math
from importlib.util import find_spec

import onnx
from onnx import helper

from onnx_stable._files import Source
from onnx_stable._files.contents import contents_of
from onnx_stable._run.child import Crashed, OverLimit
from onnx_stable._run.runtime import LoadError, Runtime, brief
from onnx_stable._run.serving import NO_RUNTIME

_MOST_NODES = 20_000  # onnxruntime takes longer over more than the whole check does
_LARGEST_KEPT = 1024  # elements
# The model may be sound, and meant for another provider, a plugin or a newer release.
_LACKS = ("NOT_IMPLEMENTED", "is not a registered function/op", "IR version", "official released")


def refusal(source: Source) -> str | None:
    """Why it does not load. Where onnxruntime cannot be asked, onnx checks the types."""
    skeleton = _without_weights(source.model)
    if len(skeleton.graph.node) > _MOST_NODES or not find_spec("onnxruntime"):
        return _type_error(skeleton)
    skeleton = source.load(skeleton)
    if contents_of(skeleton).external:
        return _type_error(skeleton)
    try:
        _load(source, skeleton)
    except OverLimit:
        return _type_error(skeleton)
    except (LoadError, Crashed) as error:
        return _type_error(skeleton) if str(error).startswith(NO_RUNTIME) else str(error)
    return None


def is_a_lack(reason: str) -> bool:
    return any(words in reason.replace("*", "") for words in _LACKS)


def _load(source: Source, skeleton: onnx.ModelProto) -> None:
    try:
        Runtime().session(skeleton)
    except LoadError:
        is_whole = len(skeleton.graph.initializer) == len(source.model.graph.initializer)
        if is_whole or (source.path is None and contents_of(source.model).external):
            raise
        with Runtime().open(source):  # an operator may need its weight to be constant
            pass


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """They become inputs."""
    graph = model.graph
    weights = {t.name: t for t in graph.initializer if math.prod(t.dims) > _LARGEST_KEPT}
    if not weights:
        return model
    given = {value.name for value in graph.input}
    skeleton = onnx.GraphProto(
        name=graph.name,
        node=graph.node,
        input=graph.input,
        output=graph.output,
        value_info=graph.value_info,
        initializer=(t for t in graph.initializer if t.name not in weights),
        sparse_initializer=graph.sparse_initializer,
    )
    skeleton.input.extend(
        helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        for name, tensor in weights.items()
        if name not in given
    )
    return onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=skeleton,
    )


def _type_error(model: onnx.ModelProto) -> str | None:
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        # onnxruntime puts up with shapes that disagree, and with unsorted nodes.
        causes = ("elem type differs", "inconsistent type", "unsupported type")
        lines = (line for line in str(error).splitlines() if any(c in line for c in causes))
        return next((brief(ValueError(line)) for line in lines), None)
    return None
