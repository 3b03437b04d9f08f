"""Open a model: parse its structure, check its files, and leave its weights where they are."""

from __future__ import annotations

import os
import stat
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from onnx_stable._errors import InputError
from onnx_stable._files import blobs, diagnosis, text, wire
from onnx_stable._files.blobs import Blob
from onnx_stable._files.contents import MAX_NESTING, contents_of
from onnx_stable._files.diagnosis import FETCH_AGAIN, BadModelError
from onnx_stable._files.embedded import Embedded
from onnx_stable._files.external import DataFiles, byte_size

PROTOBUF_LIMIT = 2**31 - 1
SNAPSHOT_LIMIT = 8 << 20  # a file this small is read once, and may then change or vanish
_PLAIN_FLOATS: dict[int, str] = {TensorProto.FLOAT: "<f4", TensorProto.FLOAT16: "<f2"}


@dataclass(frozen=True)
class Source:
    """A model whose large tensors are stubs marked EXTERNAL, and the way to their values."""

    model: ModelProto
    path: Path | None = None
    warnings: tuple[str, ...] = ()
    form: str = text.BINARY
    blob: Blob | None = None
    embedded: Embedded = field(default_factory=Embedded)
    data: DataFiles | None = None
    is_edited: bool = False  # the model is no longer what the file holds

    @property
    def name(self) -> str:
        return str(self.path or "the model")

    @property
    def files(self) -> list[str]:
        blobs = self.data.files.values() if self.data else ()
        return [str(path) for path in (self.path, *(blob.path for blob in blobs)) if path]

    def edited(self, model: ModelProto) -> Source:
        """An edit of this model, with the same weights behind it."""
        return self if model is self.model else replace(self, model=model, is_edited=True)

    def read_tensor(self, tensor: TensorProto) -> npt.NDArray[Any] | None:
        """The values of any tensor of this model; None if they are out of reach or malformed."""
        if tensor.data_location == TensorProto.EXTERNAL:
            if (array := self._floats(tensor)) is not None:
                return array
            tensor = deepcopy(tensor)
            if not self._fill(tensor):
                return None
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            return None

    def _floats(self, tensor: TensorProto) -> npt.NDArray[Any] | None:
        """Through protobuf, a weight would be in memory three times."""
        dtype = _PLAIN_FLOATS.get(tensor.data_type)
        values = self.embedded.values_of(tensor)
        if dtype is None or (values and not values.is_raw):
            return None
        span = values.span if values else self.data.span(tensor) if self.data else None
        if span is None or span.length != byte_size(tensor):
            return None
        return np.frombuffer(blobs.read([span]), dtype).reshape(tuple(tensor.dims))

    def load(self, model: ModelProto | None = None) -> ModelProto:
        """This model, or an edit of it, with all its weights in memory."""
        model = self.model if model is None else model
        if not self.embedded and not (self.data and self.data.files):
            return model
        loaded = deepcopy(model)
        for tensor in contents_of(loaded).external:
            self._fill(tensor)
        return loaded

    def _fill(self, tensor: TensorProto) -> bool:
        if values := self.embedded.values_of(tensor):
            try:
                self.embedded.fill(tensor, values)
            except DecodeError:
                raise InputError(
                    f"{self.path} is damaged in tensor {tensor.name!r}; {FETCH_AGAIN}"
                ) from None
            return True
        if self.data:
            tensor.raw_data = blobs.read([self.data.span(tensor)])
        elif not tensor.HasField("raw_data"):
            return False  # a proto does not say which folder its data files are in
        tensor.data_location = TensorProto.DEFAULT
        tensor.ClearField("external_data")
        return True


class Program(Protocol):
    """What `torch.onnx.export` returns."""

    @property
    def model_proto(self) -> ModelProto: ...


ModelLike = ModelProto | str | os.PathLike[str] | Program | Source


def open_model(model: ModelLike) -> Source:
    """Raises InputError, with the cause and the remedy, for all but a whole and safe model."""
    if isinstance(model, Source):
        return model
    model = getattr(model, "model_proto", model)
    if isinstance(model, ModelProto):
        if not model.HasField("graph"):
            raise InputError("the ModelProto has no graph; load a model into it, or pass a path")
        if contents_of(model).nesting > MAX_NESTING:
            raise InputError(f"the model {diagnosis.TOO_DEEP}")
        return Source(model)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"expected an onnx.ModelProto or a path, not {type(model).__name__}")
    path = Path(model)
    try:
        return _open_file(path)
    except BadModelError as error:
        raise InputError(f"{path} {error}") from None
    except OSError as error:
        raise blobs.unreadable(path, error) from None


def _open_file(path: Path) -> Source:
    blob = _blob_at(path)
    if not blob.size:
        raise BadModelError(f"is empty; {FETCH_AGAIN}")
    head = blobs.read([blobs.Span(blob, 0, min(blob.size, 1024))])
    embedded = Embedded()
    try:
        if not text.is_text(head):
            model, form = _parse_binary(blob, head, embedded), text.BINARY
        elif blob.size > PROTOBUF_LIMIT:
            raise BadModelError("is text of more than 2 GiB; pass the binary model")
        else:
            model, form = text.parse(blobs.read([blob.whole()]), text.format_for(path))
        contents = contents_of(model, with_operators=True)
        if contents.nesting > MAX_NESTING:
            raise BadModelError(diagnosis.TOO_DEEP)
        warnings = diagnosis.require_complete(model, contents)
    except BadModelError as error:
        # Signatures are tried last: a model's own names could happen to match one.
        raise BadModelError(diagnosis.other_format(head) or str(error)) from None
    data = DataFiles(blob.path, shown_as=path)
    for tensor in contents.external:
        if not embedded.values_of(tensor):
            data.span(tensor)
    return Source(model, path, tuple(warnings), form, blob, embedded, data)


def _blob_at(path: Path) -> Blob:
    if "\0" in str(path):
        raise BadModelError("is not a possible file name; check the path")
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        inside = next(iter(sorted(path.glob("*.onnx"))), None)
        example = f", such as {inside}" if inside else ""
        raise BadModelError(f"is a folder; name the model file itself{example}")
    if stat.S_ISREG(status.st_mode) and status.st_size > SNAPSHOT_LIMIT:
        return Blob(path.absolute(), status)
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
        raise BadModelError("is a device or a socket; name a model file")
    return Blob(path.absolute(), status, path.read_bytes())


def _parse_binary(blob: Blob, head: bytes, embedded: Embedded) -> ModelProto:
    starts_as_model = head[0] == 1 << 3 | wire.VARINT  # the IR version comes first
    try:
        structure = embedded.strip(blob)
        if blobs.size_of(structure) > PROTOBUF_LIMIT:
            raise BadModelError(
                "has more than 2 GiB besides its weights, which protobuf cannot read; "
                "export a smaller graph"
            )
        return ModelProto.FromString(blobs.read(structure))
    except wire.TooDeepError:
        raise BadModelError(diagnosis.TOO_DEEP) from None
    except wire.OverrunError as error:
        cause = f"is truncated: it has {blob.size:,} bytes and needs at least {error.offset:,}"
    except wire.MalformedError as error:
        cause = f"is damaged at byte {error.offset:,}"
    except DecodeError:
        if _nests_too_deeply(blob):
            raise BadModelError(diagnosis.TOO_DEEP) from None
        cause = "is damaged: protobuf cannot parse it"
    raise BadModelError(f"{cause}; {FETCH_AGAIN}" if starts_as_model else diagnosis.NOT_A_MODEL)


def _nests_too_deeply(blob: Blob) -> bool:
    """Protobuf gives the same error for this as for damage."""
    with blob.open() as file:
        splicer = wire.Splicer(file, lambda *_: True, lambda *_: None, lambda *_: b"")
        try:
            splicer.model(blob.size)
        except wire.TooDeepError:
            return True
        except wire.MalformedError:
            pass
    return False
