"""The converted weights of all trials, in one scratch file."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from pathlib import Path

import onnx
from onnx import helper

from onnx_stable._files import Source, blobs
from onnx_stable._files.contents import contents_of
from onnx_stable._files.embedded import SMALLEST_STUB, Embedded
from onnx_stable._files.external import DataFiles, location_of
from onnx_stable._graph.values import Array

_PAGE = 4096


class Weights:
    """Trials share most weights, so each is converted once, and none waits in memory.

    onnxruntime also maps a data file, where it would hold two copies of embedded weights.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / os.urandom(8).hex()  # unlike any data file of the model's own
        self._made: dict[Hashable, onnx.TensorProto] = {}

    def tensor(self, name: str, key: Hashable, make: Callable[[], Array]) -> onnx.TensorProto:
        """`make` is called only for a new key."""
        if key not in self._made:
            self._made[key] = self._stored(make())
        tensor = onnx.TensorProto(name=name)
        tensor.MergeFrom(self._made[key])
        return tensor

    def holds(self, tensor: onnx.TensorProto) -> bool:
        return location_of(tensor) == self._path.name

    def _stored(self, array: Array) -> onnx.TensorProto:
        if array.nbytes < SMALLEST_STUB:
            return onnx.numpy_helper.from_array(array)
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(data_type=dtype, dims=array.shape)
        is_plain = array.dtype.kind == "f" and array.itemsize > 1  # others may be packed
        data = (
            array.astype(array.dtype.newbyteorder("<"), "C", copy=False).data
            if is_plain
            else onnx.numpy_helper.from_array(array).raw_data
        )
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": self._path.name, "offset": file.tell(), "length": file.write(data)}
        tensor.data_location = tensor.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def source(self, model: onnx.ModelProto) -> Source:
        """It can be read until the next weight is added."""
        path = self._path.with_name("model.onnx")
        return Source(model, path, data=DataFiles(path, shown_as=path))


def in_memory(trial: Source) -> Source:
    """The same model, free of the scratch file. Protobuf never has to copy its weights."""
    assert trial.data is not None
    held = Embedded()
    for tensor in contents_of(trial.model).external:
        data = blobs.read([trial.data.span(tensor)])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        held.hold(tensor, data)
    return Source(trial.model, embedded=held)
