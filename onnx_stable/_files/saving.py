"""Write a model, copying its weights from where they are."""

from __future__ import annotations

import errno
import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto, numpy_helper

from onnx_stable._errors import InputError
from onnx_stable._files import blobs, text
from onnx_stable._files.atomic import Transaction
from onnx_stable._files.blobs import Blob, Piece
from onnx_stable._files.contents import MAX_NESTING, contents_of
from onnx_stable._files.embedded import SMALLEST_STUB
from onnx_stable._files.external import byte_size, is_inside, location_of, relocate
from onnx_stable._files.source import PROTOBUF_LIMIT, Source, open_model
from onnx_stable._progress import stage

# Some protobuf parsers stop a few bytes short of the limit.
LARGEST_FILE = PROTOBUF_LIMIT - 1024


@dataclass
class Saved:
    path: Path
    data_written: list[Path] = field(default_factory=list)
    data_shared: list[Path] = field(default_factory=list)  # were there already, with these bytes
    warnings: list[str] = field(default_factory=list)


def save(source: Source, path: str | os.PathLike[str]) -> Saved:
    """Write the source's model to a path, which may be its own. All or nothing."""
    target = Path(path)
    try:
        _require_writable(source, os.fspath(path))
        if not source.is_edited and source.blob and _is_own_path(source.blob, target):
            return Saved(target)
        with Transaction(target) as transaction:
            return _Writer(source, transaction).write()
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space or" if full else "check the folder and its permissions, or"
        raise InputError(
            f"{target} cannot be written ({error.strerror}); {remedy} choose another output"
        ) from None


def _is_own_path(blob: Blob, target: Path) -> bool:
    return (
        target.name == blob.path.name
        and blob.is_at(target)
        and target.parent.samefile(blob.path.parent)
    )


def _require_writable(source: Source, name: str) -> None:
    target = Path(name)
    if "\0" in name or not name:
        raise InputError(f"{name!r} is not a possible file name; choose another output")
    if target.is_dir() or name.endswith(("/", os.sep)):
        raise InputError(f"{name} is a folder; name the output file, or use --output-dir")
    # A rename would replace the device itself, or the link /dev/stdout.
    if (target.exists() and not target.is_file()) or os.path.realpath(target.parent) == "/dev":
        raise InputError(f"{name} is not a regular file; choose another output")
    if source.data and any(blob.is_at(target) for blob in source.data.files.values()):
        raise InputError(f"{name} holds the weights of {source.path}; choose another output")
    is_named_as_model = target.suffix.lower() == ".onnx" or text.format_for(target) != text.BINARY
    if not is_named_as_model and target.exists() and target.stat().st_size:
        try:
            open_model(target)
        except InputError:
            raise InputError(
                f"{name} exists and is not a model, so it may hold another model's weights; "
                "delete it or choose another output"
            ) from None


class _Writer:
    def __init__(self, source: Source, transaction: Transaction) -> None:
        self._source = source
        self._transaction = transaction
        self._target = transaction.target
        self._folder = self._target.parent
        self._permissions = source.blob.permissions if source.blob else 0o666
        self._saved = Saved(self._target)

    def write(self) -> Saved:
        source = self._source
        contents = contents_of(source.model)
        if contents.nesting > MAX_NESTING:
            raise InputError(
                f"{self._target} would nest subgraphs {contents.nesting} deep and protobuf reads "
                f"only {MAX_NESTING}; disable the rule that adds If or Loop nodes"
            )
        outside = [t for t in contents.external if not source.embedded.values_of(t)]
        moved = self._bring_data_files(outside)
        model = source.model
        if moved:
            model = deepcopy(model)
            for tensor in contents_of(model).external:
                if location_of(tensor) in moved:
                    relocate(tensor, moved[location_of(tensor)])
        self._transaction.commit(self._content(model), self._permissions)
        return self._saved

    def _content(self, model: ModelProto) -> Sequence[Piece]:
        source = self._source
        # A file that keeps its name keeps its format, even if its extension is the wrong one.
        same_name = source.path is not None and source.path.name == self._target.name
        form = source.form if same_name else text.format_for(self._target)
        is_untouched = model is source.model and not source.is_edited and form == source.form
        if source.blob and is_untouched and source.blob.size <= PROTOBUF_LIMIT:
            return [source.blob.whole()]
        pieces = self._binary(model) or self._binary(self._with_weights_outside(model))
        if pieces is None:
            raise InputError(
                f"{self._target} would pass 2 GiB even with external data; export a smaller graph"
            )
        if form == text.BINARY:
            return pieces
        content = text.serialize(ModelProto.FromString(blobs.read(pieces)), form)
        if content is None:
            raise InputError(
                f"{self._target}: the {form} format cannot hold this model exactly; "
                "write a .onnx file instead"
            )
        return [content]

    def _binary(self, model: ModelProto) -> list[Piece] | None:
        """None if the model is too large for one file."""
        try:
            pieces = self._source.embedded.restore(model.SerializeToString())
        except (EncodeError, ValueError):
            return None
        return pieces if blobs.size_of(pieces) <= LARGEST_FILE else None

    def _bring_data_files(self, tensors: list[TensorProto]) -> dict[str, str]:
        """Make each data file available from the output's folder. Returns the new locations."""
        data = self._source.data
        moved = {}
        for location in dict.fromkeys(map(location_of, tensors)):
            here = self._folder / location
            if data is None:
                if not here.is_file() or (self._target.exists() and here.samefile(self._target)):
                    raise InputError(
                        f"the ModelProto refers to the data file {location}, which is not beside "
                        f"{self._target}; pass the model's path instead, so that it can be copied"
                    )
                self._saved.data_shared.append(here)
                continue
            blob = data.files[location]
            if blob.is_at(here) and is_inside(here, self._folder):
                self._saved.data_shared.append(here)
                continue
            name = self._place(posixpath.normpath(location), [blob.whole()], blob.permissions)
            if PurePosixPath(name) != PurePosixPath(location):
                moved[location] = name
        return moved

    def _place(self, wanted: str, pieces: Sequence[Piece], permissions: int) -> str:
        """Find or create a file with this content, never touching one that exists.

        Nothing tells us which other models use a data file, so we assume that some do.
        """
        size = blobs.size_of(pieces)
        for name in self._names_like(wanted):
            path = self._folder / name
            if not os.path.lexists(path) and self._transaction.add(path, pieces, permissions):
                self._saved.data_written.append(path)
                if name != wanted:
                    self._saved.warnings.append(
                        f"the name {wanted} is in use, so the weights went to {path}"
                    )
                return name
            if path.is_file() and path.stat().st_size == size and os.access(path, os.R_OK):
                advance = stage(f"comparing {path.name}", size)
                if blobs.holds(path, pieces, advance):
                    self._saved.data_shared.append(path)
                    return name
        raise AssertionError("the names never run out")

    def _names_like(self, wanted: str) -> Iterator[str]:
        """weights.bin, weights.1.bin, ..., less those that a runtime could not use."""
        first = PurePosixPath(wanted)
        parent = self._folder / first.parent
        blocked = any(
            os.path.lexists(self._folder / part) and not (self._folder / part).is_dir()
            for part in first.parents[:-1]
        )
        if blocked or not is_inside(parent, self._folder):
            first = PurePosixPath(first.name)
        numbered = (first.with_stem(f"{first.stem}.{count}") for count in itertools.count(1))
        for name in map(str, itertools.chain([first], numbered)):
            is_output = name.casefold() == self._target.name.casefold()
            if not is_output and is_inside(self._folder / name, self._folder):
                yield name

    def _with_weights_outside(self, model: ModelProto) -> ModelProto:
        """Move every large tensor that is inside the model to one new data file."""
        model = deepcopy(model)
        pieces: list[Piece] = []
        moved = []
        end = 0
        for tensor in contents_of(model).tensors:
            values = self._raw_values(tensor)
            if values is None:
                continue
            length = blobs.size_of([values])
            # Runtimes map weights into memory, by the page on POSIX and by 64 KiB on Windows.
            padding = -end % (1 << 16 if length >= 1 << 20 else 1 << 12)
            pieces += [bytes(padding), values]
            moved.append((tensor, end + padding, length))
            end += padding + length
        name = self._place(f"{self._target.name}.data", pieces, self._permissions)
        self._saved.warnings.append(f"the model passes 2 GiB, so its weights are now in {name}")
        for tensor, offset, length in moved:
            for values_field in _VALUE_FIELDS:
                tensor.ClearField(values_field)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": name, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
        return model

    def _raw_values(self, tensor: TensorProto) -> Piece | None:
        """The tensor's bytes as a data file holds them; None if it is to stay as it is."""
        embedded = self._source.embedded.values_of(tensor)
        if embedded and embedded.is_raw:
            return embedded.span
        is_outside = tensor.data_location == TensorProto.EXTERNAL and not embedded
        if is_outside or (byte_size(tensor) or 0) < SMALLEST_STUB:
            return None
        if tensor.HasField("raw_data"):
            return tensor.raw_data
        array = self._source.read_tensor(tensor)
        return None if array is None else numpy_helper.from_array(array).raw_data


_VALUE_FIELDS = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "external_data",
)
