"""Finds the samples that a user names, and reads each one only when it is wanted."""

from __future__ import annotations

import base64
import io
import json
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from onnx_stable._errors import InputError

Sample = Mapping[str, Any] | str | os.PathLike[str]
Role = Literal["input", "output"]
# By name; or by position, where the file gives none. None is the key of a lone array.
Arrays = dict[str | int | None, Any]

_SUFFIXES = (".npz", ".npy", ".json", ".jsonl", ".pb")
_FORMS = ".npz, .npy, .json, .jsonl or .pb"
_REMEDY = "save the arrays with numpy.savez(path, name=array, ...)"
_NUMBERED = re.compile(r"(in|out)put_(\d+)\.pb")


@dataclass(frozen=True)
class Entry:
    """One sample that has not been read yet."""

    name: str
    read: Callable[[], Arrays]
    is_file: bool = True


class Listing:
    """The samples that are given, the files that hold them, and the files that were passed over."""

    def __init__(self, given: Sample | Iterable[Sample], role: Role = "input") -> None:
        self.entries: list[Entry] = []
        self.files: list[str] = []
        self.skipped: list[str] = []
        self._role = role
        if isinstance(given, Mapping):
            self.entries.append(Entry(f"the {role}s", partial(dict, given), is_file=False))
            return
        is_one = isinstance(given, str | bytes | np.ndarray) or not isinstance(given, Iterable)
        listed: list[Any] = [given] if is_one else [*given]  # type: ignore[misc]
        for each in listed:
            if isinstance(each, Mapping):
                name = f"sample {len(self.entries)}"
                self.entries.append(Entry(name, partial(dict, each), is_file=False))
            elif isinstance(each, str | os.PathLike):
                self._add(os.fspath(each))
            else:
                kind = type(each).__name__
                raise InputError(
                    f"{role}s must be a dict or a path, or a list of those, not {kind}"
                )
        if not self.entries:
            raise InputError(f"the list of {role}s is empty; give at least one sample")

    def _add(self, path: str) -> None:
        count = len(self.entries)
        if not os.path.exists(path) and path.lstrip().startswith(("{", "[")):
            self._add_json(lambda: path, "the JSON argument")
        elif os.path.isdir(path):
            self._add_folder(Path(path), set())
        else:
            self._add_file(path)
        if len(self.entries) == count:
            raise InputError(f"{path} holds no sample; give {_FORMS} files, or ONNX test data")

    def _add_folder(self, folder: Path, seen: set[Path]) -> None:
        seen.add(folder.resolve())  # a link may lead back up
        with _reading(folder):
            inside = [each for each in folder.iterdir() if not each.name.startswith(".")]
        inside.sort(key=_natural_order)
        numbered = [each for each in inside if _NUMBERED.fullmatch(each.name)]
        others = [each for each in inside if each not in numbered]
        files = [each for each in others if each.suffix.lower() in _SUFFIXES and not each.is_dir()]
        if files and (numbered or any(each.name.startswith("test_data_set_") for each in others)):
            raise InputError(
                f"{folder} holds both {files[0].name} and ONNX test data; name the ones that you "
                "mean"
            )
        if numbered:
            own = [each for each in numbered if each.name.startswith(self._role)]
            self.entries.append(Entry(str(folder), partial(_data_set, own)))
            self.files += map(str, numbered)
        for each in others:
            if not each.is_dir():
                (self._add_file if each in files else self.skipped.append)(str(each))
            elif each.resolve() not in seen:
                self._add_folder(each, seen)

    def _add_file(self, path: str) -> None:
        self.files.append(path)
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            self._add_json(partial(_bytes, path), path)
        elif suffix == ".jsonl":
            with _reading(path), open(path, "rb") as file:
                for number, line in enumerate(file, 1):
                    if line.strip():
                        name, place = f"{path}:{number}", (file.tell() - len(line), len(line))
                        text = partial(_bytes, path, *place)
                        self.entries.append(Entry(name, partial(_json_sample, text, name)))
        else:
            read = partial(_data_set, [Path(path)]) if suffix == ".pb" else partial(_arrays, path)
            self.entries.append(Entry(path, read))

    def _add_json(self, text: Callable[[], str | bytes], name: str) -> None:
        content = _json(text(), name)
        if isinstance(content, list) and all(isinstance(each, dict) for each in content):
            labelled = ((f"{name}[{at}]", each) for at, each in enumerate(content))
            self.entries += (Entry(label, partial(_named, each, label)) for label, each in labelled)
        else:  # it is parsed again, so that a folder of them is never in memory at once
            self.entries.append(Entry(name, partial(_json_sample, text, name)))


@contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _bytes(path: str | Path, start: int = 0, length: int = -1) -> bytes:
    with _reading(path), open(path, "rb") as file:
        if start:
            file.seek(start)
        return file.read(length)


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """2.npz comes before 10.npz."""
    parts = re.findall(r"[0-9]+|[^0-9]+", path.name)
    return [(int(part) if part[0] in "0123456789" else -1, part) for part in parts]


def _arrays(path: str) -> Arrays:
    with _reading(path), open(path, "rb") as file:
        if not file.peek(6).startswith((b"PK\3\4", b"PK\5\6", b"\x93NUMPY")):
            raise InputError(f"{path} is not an {_FORMS} file; {_REMEDY}")
        return _loaded(file, path)


def _loaded(file: Any, name: str) -> Arrays:
    try:
        loaded = np.load(file, allow_pickle=False)
        arrays = {None: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        cause = "holds pickled objects, which are never loaded" if "pickle" in str(error) else None
        raise InputError(f"{name} {cause or 'is damaged'}; {_REMEDY}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{name} is a zip file of something other than arrays; {_REMEDY}")
    return dict(arrays.items())


def _json(text: str | bytes, name: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InputError(f"{name} gives {key!r} twice; keep one sample in each object")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def _json_sample(text: Callable[[], str | bytes], name: str) -> Arrays:
    content = _json(text(), name)
    return _named(content, name) if isinstance(content, dict) else {None: _array(content, name)}


def _named(content: dict[str, Any], name: str) -> Arrays:
    return {key: _Unread(value, f"{name}: {key!r}") for key, value in content.items()}


@dataclass(frozen=True)
class _Unread:
    """A JSON value, which need only be an array if the model takes it."""

    content: Any
    place: str

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return _array(self.content, self.place)


def _array(value: Any, place: str) -> Any:
    if isinstance(value, dict) and value.get("polygraphy_class") == "ndarray":
        try:
            saved = base64.b64decode(value["array"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{place} is damaged; save it again") from None
        return next(iter(_loaded(io.BytesIO(saved), place).values()))
    kinds = set(map(type, np.array(value, object).ravel()))
    if not (kinds <= {int, float} or kinds in ({bool}, {str})):
        cause = "has rows of unequal length" if list in kinds else "is not all numbers or all text"
        raise InputError(f"{place} {cause}; write it as nested lists of one shape")
    return np.array(value)


def _data_set(paths: list[Path]) -> Arrays:
    arrays: Arrays = {}
    for path in paths:
        data, number = _bytes(path), _NUMBERED.fullmatch(path.name)
        try:
            tensor = TensorProto.FromString(data)
            if tensor.data_location == TensorProto.EXTERNAL:
                raise ValueError
            array = numpy_helper.to_array(tensor)
        except (DecodeError, ValueError, TypeError, KeyError):
            raise InputError(f"{path} is not one whole ONNX tensor; {_REMEDY}") from None
        if tensor.name in arrays:
            raise InputError(f"{path.parent} gives {tensor.name!r} twice; delete one of the files")
        arrays[tensor.name or (int(number[2]) if number else None)] = array
    return arrays


def require_apart(target: str | os.PathLike[str], files: Iterable[str], what: str) -> None:
    """Refuse to write over any of these."""
    for other in files:
        is_linked = os.path.exists(target) and os.path.exists(other)
        if os.path.realpath(target) == os.path.realpath(other) or (
            is_linked and os.path.samefile(target, other)
        ):
            raise InputError(f"{what} would overwrite {other}; choose another name")
