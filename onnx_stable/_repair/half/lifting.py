"""Any model as a float32 one, with its weights still on disk."""

from __future__ import annotations

import copy
from collections.abc import Hashable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from onnx_stable._files import Source
from onnx_stable._files.contents import contents_of
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32
from onnx_stable._graph.protos import all_graphs
from onnx_stable._graph.values import Array

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "element_type")


class Lifted:
    """A copy of the model, with float32 wherever it had float16."""

    def __init__(self, original: onnx.ModelProto, source: Source) -> None:
        self.model = model = copy.deepcopy(original)
        self._source = source
        self._halves: set[Hashable] = set()  # the places on disk that hold float16
        for tensor in contents_of(model).tensors:
            if tensor.data_type != FLOAT16:
                continue
            if tensor.data_location == TensorProto.EXTERNAL:
                self._halves.add(_place(tensor))
                tensor.data_type = FLOAT32
            elif (array := source.read_tensor(tensor)) is not None:
                tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float32), tensor.name))
        for graph in all_graphs(model.graph):
            for info in (*graph.input, *graph.output, *graph.value_info):
                _lift_type(info.type)
            for attribute in (each for node in graph.node for each in node.attribute):
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i == FLOAT16:
                    attribute.i = FLOAT32

    def read_tensor(self, tensor: TensorProto) -> Array | None:
        if tensor.data_type != FLOAT32 or tensor.data_location != TensorProto.EXTERNAL:
            return self._source.read_tensor(tensor)
        held = TensorProto()
        held.CopyFrom(tensor)
        held.data_type = FLOAT16 if _place(tensor) in self._halves else FLOAT32
        array = self._source.read_tensor(held)
        return None if array is None else array.astype(np.float32, copy=False)


def _place(tensor: TensorProto) -> Hashable:
    return tuple((entry.key, entry.value) for entry in tensor.external_data)


def _lift_type(declared: onnx.TypeProto) -> None:
    if declared.tensor_type.elem_type == FLOAT16:
        declared.tensor_type.elem_type = FLOAT32
    for wrapper in (declared.sequence_type, declared.optional_type):
        if wrapper.HasField("elem_type"):
            _lift_type(wrapper.elem_type)
