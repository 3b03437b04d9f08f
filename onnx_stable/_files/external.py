"""Tensors whose values are in data files beside the model."""

from __future__ import annotations

import math
import os
import posixpath
import stat
from pathlib import Path, PureWindowsPath

from onnx import TensorProto, helper

from onnx_stable._errors import InputError
from onnx_stable._files.blobs import Blob, Span, unreadable
from onnx_stable._files.diagnosis import LFS_POINTER

_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4": 4, "FLOAT6": 6}


def location_of(tensor: TensorProto) -> str:
    # Protobuf hands back bytes for a string that is not UTF-8.
    return os.fsdecode(_entries(tensor).get("location", ""))


def relocate(tensor: TensorProto, location: str) -> None:
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = location


def is_inside(path: Path, folder: Path) -> bool:
    """Is the path still under the folder once links are followed? onnxruntime insists on it."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def byte_size(tensor: TensorProto) -> int | None:
    """What the type and shape call for; None for a type that has no fixed size or is unknown."""
    try:
        name = TensorProto.DataType.Name(tensor.data_type)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except (KeyError, ValueError):
        return None
    if dtype.hasobject or any(extent < 0 for extent in tensor.dims):
        return None
    bits = _PACKED_BITS.get(name.partition("E")[0], 8 * dtype.itemsize)
    return (math.prod(tensor.dims) * bits + 7) // 8


class DataFiles:
    """The data files of the model at one path. Finding a tensor checks it, and reads nothing."""

    def __init__(self, model_path: Path, shown_as: Path) -> None:
        self._model_path = model_path
        self._name = shown_as
        self.files: dict[str, Blob] = {}  # by location

    def span(self, tensor: TensorProto) -> Span:
        location = location_of(tensor)
        if location not in self.files:
            self.files[location] = self._find(location, tensor)
        blob = self.files[location]
        offset, stated = self._number(tensor, "offset"), self._number(tensor, "length")
        needed = byte_size(tensor)
        if needed is None:
            needed = stated or max(blob.size - offset, 0)
        elif 0 < stated < needed:
            raise self._error(
                f"tensor {tensor.name!r} needs {needed:,} bytes but its external data has a "
                f"length of {stated:,}; export the model again"
            )
        end = offset + max(needed, stated)
        if end > blob.size:
            raise self._error(
                f"its data file {location} is too short: it has {blob.size:,} bytes and tensor "
                f"{tensor.name!r} ends at {end:,}; copy or download that file again"
            )
        return Span(blob, offset, needed)

    def _number(self, tensor: TensorProto, key: str) -> int:
        text = _entries(tensor).get(key, "0")
        if not (text.isascii() and text.isdigit() and len(text) <= 20):
            raise self._error(
                f"tensor {tensor.name!r} has the external data {key} {text[:40]!r}, which is not "
                "a count of bytes; export the model again"
            )
        return int(text)

    def _find(self, location: str, tensor: TensorProto) -> Blob:
        if not location or "\0" in location:
            raise self._error(
                f"tensor {tensor.name!r} is marked external but names no data file; "
                "export the model again"
            )
        remedy = "move the data beside the model and give it a plain relative location"
        if PureWindowsPath(location).anchor:  # which takes in POSIX's leading slash
            raise self._error(f"its data location {location} is an absolute path; {remedy}")
        if posixpath.normpath(location.replace("\\", "/")).split("/")[0] == "..":
            raise self._error(f"its data location {location} climbs out of its folder; {remedy}")
        folder = self._model_path.parent
        path = folder / location
        try:
            status = path.stat()
            # In a Hugging Face cache the model and its data are both links into one folder.
            real_folder = Path(os.path.realpath(self._model_path)).parent
            if not (is_inside(path, folder) or is_inside(path, real_folder)):
                raise self._error(
                    f"its data file {location} is a link that leads out of the model's folder, "
                    "which onnxruntime refuses too; replace the link with a copy or a hard link"
                )
            if not stat.S_ISREG(status.st_mode):
                raise self._error(f"its data file {location} is not a regular file; {remedy}")
            with path.open("rb", buffering=0) as file:
                if status.st_size < 1024 and file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise self._error(
                        f"its data file {location} is a Git LFS pointer; run `git lfs pull`"
                    )
        except (FileNotFoundError, NotADirectoryError):
            raise self._error(
                f"its data file {location} is missing; copy or download it to {path}"
            ) from None
        except OSError as error:
            raise unreadable(path, error) from None
        return Blob(path, status)

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._name}: {message}")


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
